// Which label each image gets, in the layouts and tables that people have.

#include <fmt/core.h>

#include <map>
#include <sstream>

#include "autograd/ops.h"
#include "data/image_file.h"
#include "data/image_folder.h"
#include "tests/support/tensors.h"

namespace folder_layout_test {

using namespace tessera;
namespace fs = std::filesystem;

namespace {

using Names = std::vector<std::string>;

class Tree {
 public:
  /// The images' paths, with spaces between them.
  explicit Tree(const std::string& images) {
    data::write_png(zeros({3, 1, 1}).to(DType::u8), *this / ".pixel");
    std::istringstream words(images);
    for (std::string name; words >> name;) write(name, test::read_file(*this / ".pixel"));
  }

  fs::path operator/(const std::string& name) const { return root_.path() / name; }

  void write(const std::string& name, const std::string& contents) const {
    fs::create_directories((*this / name).parent_path());
    test::write_file(*this / name, contents);
  }

  data::ImageFolder open(const std::string& part = "", const Names& classes = {}) const {
    return data::ImageFolder(*this / part, {.size = 1, .classes = classes});
  }

  /// As in "a.png=cat b.png=dog".
  std::string labels(const std::string& part = "") const {
    const data::ImageFolder images = open(part);
    std::string pairs;
    for (int64_t i = 0; i < images.size(); ++i) {
      pairs += fmt::format("{}{}={}", i == 0 ? "" : " ", images.path(i).filename().string(),
                           images.classes().at(images.get(i)[1].item<int64_t>()));
    }
    return pairs;
  }

 private:
  test::TempDir root_;
};

const std::string pets = "a.png=cat b.png=dog c.png=cat";

}  // namespace

TEST_CASE("Splits and wrappers are never taken for classes") {
  for (const std::string images : {
           "train/cat/a.png train/dog/b.png test/1.png test/2.png",
           "train/cat/a.png train/dog/b.png val/ILSVRC2012_val_1.JPEG test/1.png",
           "TRAIN/cat/a.png TRAIN/dog/b.png Test/test/1.png",
           "train/cat/a.png train/dog/b.png test1/1.png docs/1.png plots/1.png logo/1.png",
           "train/cat/a.png train/dog/b.png test_stg1/1.png",
           "train/cat/a.png train/dog/b.png unlabeled/1.png",
           "train/cat/a.png train/dog/b.png train_extra/1.png",
           "train/cat/a.png train/dog/b.png train2/cat/1.png train2/dog/1.png",
           "trainval/cat/a.png trainval/dog/b.png test/1.png",
           "train/cat/images/a.png train/dog/images/b.png val/images/1.png test/images/1.png",
           "seg_train/seg_train/cat/a.png seg_train/seg_train/dog/b.png seg_pred/seg_pred/1.png",
           "images/cat/a.png images/dog/b.png test/1.png",
           "TrainSet/cat/a.png TrainSet/dog/b.png testset/1.png",
           "archive/pets/cat/a.png archive/pets/dog/b.png __MACOSX/archive/._a.png .cache/1.png",
           "pets/cat/a.png pets/dog/b.png pets/preview.png cover.png",
           "cat/a.png dog/b.png runs/vit-1/metrics.jsonl runs/vit-1/throughput.jsonl runs/loss.png",
           "cat/a.png dog/b.png first/metrics.jsonl first/throughput.jsonl first/loss.png",
       }) {
    INFO(images);
    CHECK(Tree(images).labels() == "a.png=cat b.png=dog");
  }
}

TEST_CASE("ImageFolder asks for one split where two have labels") {
  for (const auto& [train, test] : std::map<std::string, std::string>{
           {"train", "dev"}, {"training_set", "test_set"}, {"seg_train", "seg_test"}, {"Train2017", "Val2017"}}) {
    const Tree tree(fmt::format("{0}/cat/a.png {0}/dog/b.png {1}/dog/c.png", train, test));
    REQUIRE_INPUT_ERROR(tree.open(), "a training set and a test set", tree / train, tree / test);
    CHECK(tree.open(test, {"Cat", "Dog"}).get(0)[1].item<int64_t>() == 1);
  }
}

TEST_CASE("A class may be named as a split is") {
  for (const auto& [images, classes] : std::map<std::string, Names>{
           {"car/1.png train/1.png", {"car", "train"}},
           {"bus/1.png car/1.png train/steam/1.png train/diesel/1.png", {"bus", "car", "train"}},
           {"car/suv/1.png car/van/1.png train/steam/1.png train/diesel/1.png", {"car", "train"}},
           {"car/images/1.png train/images/1.png", {"car", "train"}},
           {"bullet_train/1.png test_tube/1.png", {"bullet_train", "test_tube"}},
           {"invalid/1.png valid/1.png", {"invalid", "valid"}},
           {"invalid/torn/1.png invalid/fake/1.png valid/1.png", {"invalid", "valid"}},
           {"control/1.png test/1.png", {"control", "test"}},
           {"runs/1.png walks/1.png", {"runs", "walks"}},
           {"faces/1.png faces/2.png", {"faces"}},
           {"train/car/1.png train/train/1.png test/1.png", {"car", "train"}},
       }) {
    INFO(images);
    CHECK(Tree(images).open().classes() == classes);
  }
}

TEST_CASE("A layout without labels, or with two readings, is refused with the cause") {
  REQUIRE_INPUT_ERROR(Tree("train/1.png train/2.png test/3.png").open(), "train' has 2 images", "no labels");
  REQUIRE_INPUT_ERROR(Tree("train/images/1.png test/images/3.png").open(), "train' has 1 images", "no labels");
  REQUIRE_INPUT_ERROR(Tree("IMG_1.png DSC_2.png").open(), "no labels", "labels.csv");
  REQUIRE_INPUT_ERROR(Tree("train/cat/1.png train/dog/1.png check/cat/1.png check/dog/1.png").open(),
                      "could be a class beside 'check'", "train and val");
  REQUIRE_INPUT_ERROR(Tree("pets/cat/1.png pets/dog/1.png test/1.png").open(), "could be a class beside 'test'");
  REQUIRE_INPUT_ERROR(Tree("train_cat/1.png train_dog/1.png test_cat/1.png").open(), "named as training sets");
}

TEST_CASE("Names such as cat.0.jpg are labels") {
  CHECK(Tree("train/cat.0.jpg train/dog.10.jpg test1/1.jpg").labels() == "cat.0.jpg=cat dog.10.jpg=dog");
}

TEST_CASE("Links lead to classes, and none is dropped unsaid") {
  const Tree tree("pets/ant/a.png store/b.png pets/cow/c.png");
  fs::create_directory_symlink(tree / "gone", tree / "pets/bee");
  REQUIRE_INPUT_ERROR(tree.open("pets"), "pets/bee", "broken link", "gone");
  fs::rename(tree / "store", tree / "gone");
  CHECK(tree.labels("pets") == "a.png=ant b.png=bee c.png=cow");

  fs::create_directory(tree / "pets/empty");
  fs::create_symlink("nowhere", tree / "pets/cow/more");
  CHECK(tree.open("pets").skipped() == std::vector{tree / "pets/empty", tree / "pets/cow/more"});

  const auto with_link = [&](const std::string& target, const std::string& link, const std::string& cause) {
    fs::create_directory_symlink(target, tree / link);
    REQUIRE_INPUT_ERROR(tree.open("pets"), cause);
    fs::remove(tree / link);
  };
  with_link("..", "pets/cow/up", "loop");
  with_link(".", "pets/self", "loop");
  with_link("knot", "pets/knot", "broken link");
  with_link("cow", "pets/cattle", "two labels");
}

TEST_CASE("labels.csv is read as spreadsheets and pandas save it") {
  const Tree tree("images/a.png images/b.png images/c.png");
  for (const std::string table : {
           "filename,label\na.png,cat\nb.png,dog\nc.png,cat\n",
           "\uFEFFa.png,cat\r\nb.png,dog\r\nc.png,cat",
           "Datei;Tier\rc.png;cat\rb.png;dog\ra.png;cat\r",
           "sep=|\nfile|class\na.png|cat\nb.png|dog\nc.png|cat\n",
           "label\timage\ncat\ta\ndog\tb\ncat\tc\n",
           "\"\",\"file\",\"kind\"\n\"1\",\"a.png\",\"cat\"\n\"2\",\"b.png\",\"dog\"\n\"3\",\"c.png\",\"cat\"\n",
           ",0,1\n0,a.png,cat\n1,b.png,dog\n2,c.png,cat\n",
           "7,a.png,cat\n3,b.png,dog\n5,c.png,cat\n",
           "My pets,,\n,,\nFile Name , Label,\n a.png , cat ,\n\n,,\nb.png, \"dog\",\nc.png,cat,\n,,\n",
           "path,width,label,note\nimages/a.png,1,cat,\"two\nlines\"\n./images/b.png,2,dog,\nimages/c.png,2,cat,\n",
           "C:\\me\\images\\a.png,cat\n/home/me/B.PNG,dog\nc.jpg,cat\nc.png,cat\n",
           "id,class_id,class_name\na,0,cat\nb,1,dog\nc,0,cat\n",
           "filename, cat, dog, eel\na.png, 1, 0, 0\nb.png, 0, 1, 0\nc.png, 1, 0, 0\n",
           "a.png cat\nb.png dog\nc.png cat\n",
           "file,split,species\na.png,train,cat\nb.png,train,dog\nc.png,test,cat\n",
       }) {
    INFO(table);
    tree.write("labels.csv", table);
    CHECK(tree.labels() == pets);
    CHECK(tree.labels("images") == pets);
    CHECK(tree.open().skipped().empty());
  }
  tree.write("images/labels.csv", "file,label\n");
  REQUIRE_INPUT_ERROR(tree.open("images"), "images/labels.csv' does not give");
  fs::remove(tree / "images/labels.csv");
  tree.write("labels.csv", "a.png;tench, Tinca\nb.png;\"6\"\" nail; bent\"\nc.png;tench, Tinca\n");
  CHECK(tree.open().classes() == Names{"6\" nail; bent", "tench, Tinca"});
}

TEST_CASE("Numbered files and numeric labels are not mistaken for an index") {
  const Tree tree("000.png 001.png 002.png 003.png");
  for (const std::string table : {
           ",id,label\n0,3,10\n1,2,2\n2,1,2\n3,0,1\n",
           "label,id\n10.0,3.0\n2.0,2.0\n2.0,1.0\n1.0,0.0\n",
           "0,1\n003.png,10\n002.png,2\n001.png,2\n000.png,1\n",
           "003,10\n002,2\n001,2\n000,1\n",
       }) {
    INFO(table);
    tree.write("labels.csv", table);
    CHECK(tree.labels() == "000.png=1 001.png=2 002.png=2 003.png=10");
    CHECK(tree.open().classes() == Names{"1", "2", "10"});
  }
  tree.write("labels.csv", "0,3,cat\n1,2,dog\n2,1,dog\n3,0,cat\n");
  REQUIRE_INPUT_ERROR(tree.open(), "both column 1 and column 2 name images");
}

TEST_CASE("A table beside the splits labels only its own") {
  for (const std::string name : {"train.csv", "trainLabels.csv", "labels.csv", "annotations/labels.csv"}) {
    INFO(name);
    const Tree tree("train/a.png train/b.png train/c.png test/a.png test/b.png test/c.png");
    tree.write(name, "id,breed\na,cat\nb,dog\nc,cat\n");
    tree.write("test.csv", "id,age\na,1\nb,2\nc,2\n");
    tree.write("sample_submission.csv", "id,breed\na,dog\nb,cat\nc,dog\n");
    CHECK(tree.labels() == pets);
    CHECK(tree.labels(name) == pets);
    if (!name.starts_with("annotations")) CHECK(tree.labels("train") == pets);
    CHECK(tree.open().path(0) == tree / "train/a.png");
  }
  const Tree tree("train/a.png train/b.png test/a.png test/b.png");
  tree.write("labels.csv", "test/a.png,dog\ntest/b.png,cat\ntrain/a.png,cat\ntrain/b.png,dog\n");
  CHECK(tree.labels("train") == "a.png=cat b.png=dog");
  CHECK(tree.labels("test") == "a.png=dog b.png=cat");
}

TEST_CASE("A table with gaps says what it leaves out, and one in doubt is refused") {
  const Tree tree("a.png b.png c.png d.png");
  tree.write("labels.csv", "file,label\nz.png,yak\na.png,cat\nb.png,dog\nc.png,\n");
  CHECK(tree.labels() == "a.png=cat b.png=dog");
  CHECK(tree.open().skipped() == std::vector{tree / "z.png", tree / "c.png", tree / "d.png"});

  for (const auto& [table, cause] : std::map<std::string, std::string>{
           {"a.png,cat\nb.png,dog\na.png,dog\n", "'a.png' is 'cat' in line 1 and 'dog' in line 3"},
           {"file,kind,sex\na,cat,f\nb,dog,f\nc,cat,m\n", "column 'kind', column 'sex'"},
           {"file,cat,dog\na,1,0\nb,0,1\nc,1,1\n", "column 'cat', column 'dog'"},
           {"file,label\na,cat\nb,dog, big\n", "line 3: the row has 3 cells"},
           {"file,label\na,\"cat\nb,dog\n", "line 2: a quote is never closed"},
           {"file,split\na,train\nb,train\nc,test\n", "labels.csv' does not give"},
           {"file,label\na,0.25\nb,1.5\n", "holds no classes"},
           {"file,label\nx.png,cat\ny.png,dog\n", "labels.csv' does not give their file names"},
           {std::string("\xFF\xFE"
                        "a\0,\0",
                        6),
            "UTF-16"},
       }) {
    tree.write("labels.csv", table);
    REQUIRE_INPUT_ERROR(tree.open(), "labels.csv", cause);
  }
}

TEST_CASE("Class folders win over a table that agrees, and one that cuts across them must be chosen") {
  const Tree tree("one/a.png one/b.png two/c.png");
  tree.write("labels.csv", "a.png,0\nb.png,0\nc.png,1\n");
  CHECK(tree.labels() == "a.png=one b.png=one c.png=two");
  tree.write("labels.csv", "a.png,cat\nb.png,dog\nc.png,cat\n");
  REQUIRE_INPUT_ERROR(tree.open(), "another label than their folder's name", "give it in place of the folder");
  CHECK(tree.labels("labels.csv") == pets);
}

TEST_CASE("A table about something else does not get in the way of class folders") {
  for (const auto& [name, table] : std::map<std::string, std::string>{
           {"labels.csv", "file,split\na.png,train\nb.png,test\nc.png,test\n"},
           {"train.csv", "file,fold\na.png,0\nb.png,1\nc.png,1\n"},
           {"metadata.csv", "file,label\na.png,day\nb.png,night\nc.png,night\n"},
       }) {
    INFO(name);
    const Tree tree("cat/a.png cat/b.png dog/c.png");
    tree.write(name, table);
    CHECK(tree.labels() == "a.png=cat b.png=cat c.png=dog");
  }
}

}  // namespace folder_layout_test
