#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "segmented.h"

namespace tessera {

namespace detail {

[[noreturn]] void throw_list_index(int64_t index, size_t size);

/// What Sequential and ModuleList share: children named by their positions.
template <class Container, class Element>
class ModuleSequence {
 public:
  /// Constructs a child at the end, from `args`.
  template <class M = Element, class... Args>
    requires(!PassesOptions<M, Args...>)
  M& append(Args&&... args) {
    return make<M>(std::forward<Args>(args)...);
  }
  template <class M = Element>
  M& append(const typename M::Options& options) {
    return make<M>(options);
  }
  template <class M = Element, class A>
  M& append(A&& a, const typename M::Options& options) {
    return make<M>(std::forward<A>(a), options);
  }
  template <class M = Element, class A, class B>
  M& append(A&& a, B&& b, const typename M::Options& options) {
    return make<M>(std::forward<A>(a), std::forward<B>(b), options);
  }
  template <class M = Element, class A, class B, class C>
  M& append(A&& a, B&& b, C&& c, const typename M::Options& options) {
    return make<M>(std::forward<A>(a), std::forward<B>(b), std::forward<C>(c), options);
  }

  /// Appends an existing child, which other modules may share. It is registered as `name`, or else by its position.
  template <class M>
  M& push_back(const std::shared_ptr<M>& child, const std::string& name = {}) {
    static_cast<Container&>(*this).adopt(name.empty() ? std::to_string(size()) : name, child);
    elements_.push_back(child.get());
    return *child;
  }

  int64_t size() const { return static_cast<int64_t>(elements_.size()); }

  /// A negative index counts from the end.
  Element& operator[](int64_t index) const {
    if (index < -size() || index >= size()) throw_list_index(index, elements_.size());
    return *elements_[static_cast<size_t>(index < 0 ? index + size() : index)];
  }

  struct Iterator {
    Element* const* position;
    Element& operator*() const { return **position; }
    Iterator& operator++() {
      ++position;
      return *this;
    }
    friend bool operator==(const Iterator&, const Iterator&) = default;
  };
  Iterator begin() const { return {elements_.data()}; }
  Iterator end() const { return {elements_.data() + elements_.size()}; }

 private:
  friend Container;
  ModuleSequence() = default;

  template <class M, class... Args>
  M& make(Args&&... args) {
    return push_back(std::make_shared<M>(std::forward<Args>(args)...));
  }

  std::vector<Element*> elements_;
};

}  // namespace detail

namespace nn {

/// Runs its children in order. Each child must be callable with one tensor, and is one pipeline segment.
class Sequential : public Segmented, public detail::ModuleSequence<Sequential, ModuleBase> {
 private:
  friend ModuleSequence;

  template <class M>
  void adopt(const std::string& name, const std::shared_ptr<M>& child) {
    M& module = add(name, child);
    add_segment({name}, [&module](const Tensor& x) { return module(x); }, !module.parameters().empty());
  }
};

/// Holds children of type `Element`, or derived from it, for its owner to call.
template <class Element = Module>
class ModuleList : public ModuleBase, public detail::ModuleSequence<ModuleList<Element>, Element> {
 private:
  friend detail::ModuleSequence<ModuleList, Element>;

  void adopt(const std::string& name, const std::shared_ptr<Element>& child) { add(name, child); }
};

}  // namespace nn
}  // namespace tessera
