#include "data/csv.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "autograd/ops.h"
#include "core/errors/fail.h"
#include "tests/support/tensors.h"

namespace csv_test {

using namespace tessera;
using Names = std::vector<std::string>;

namespace {

data::Table read(const std::string& contents, const data::CsvOptions& options = {}) {
  const test::TempDir folder;
  test::write_file(folder.path() / "table.csv", contents);
  return data::read_csv(folder.path() / "table.csv", options);
}

}  // namespace

TEST_CASE("csv: the ways of saving one table give the same values") {
  const std::string contents =
      GENERATE("a,b\n1.5,-2\n1234.25,0.001\n", "a,b\r1.5,-2\r1234.25,1e-3",
               "\xEF\xBB\xBF"
               "a,b\r\n1.5,-2\r\n1234.25,1E-03\r\n",
               "a;b\n1,5;-2\n1234,25;0,001\n", "sep=;\na;b\n1,5;-2\n1.234,25;1,00E-03\n;\n;\n",
               "a\tb\n+1,5\t\xE2\x88\x92"
               "2\n1\xC2\xA0"
               "234,25\t,001\n",
               "a;b\n1.5;-2\n1'234.25;.001\n", "\"a\",\"b\"\n\"1.5\", \"-2\"\n\"1,234.25\" , 0.001 \n",
               "a,b\n\"1,5\",-2\n\"1234,25\",\"0,001\"\n", ",a,b\n7,1.5,-2\n3,1234.25,0.001\n",
               ",,a,b\n7,0,1.5,-2\n7,1,1234.25,0.001\n", "a,b\n1.5,-2\n# 5,6\n1234.25,0.001\n",
               ",Unnamed: 0,a,b\n0,7,1.5,-2\n1,3,1234.25,0.001\n",
               "day,a,note,b\n2024-01-02,1.5,\"x,\n\"\"y\"\"\",-2\n,,,\n03.01.2024,1234.25,,0.001\n",
               "Sensor log,,\nsecond line,,\n,,\na,b,\n1.5,-2,\n\n1234.25,0.001,\n",
               "# a b\n1.5   -2\n 1234.25 0.001\n# the end\n",
               "note,a,b\n\"x\ny;z\nv;w\",1.5,-2\n\"x\ny;z\nv;w\",1234.25,0.001\n",
               "# by me, today\na b\n1.5 -2\n1234.25 0.001\n", "# made today\n# a,b\n1.5,-2\n1234.25,0.001\n");
  INFO(contents);
  const data::Table table = read(contents);
  CHECK(table.columns == Names{"a", "b"});
  CHECK(table.values.dtype() == DType::f32);
  test::require_close(table.values, tensor({{1.5, -2.0}, {1234.25, 0.001}}), {.atol = 0});
}

TEST_CASE("csv: columns are chosen by name, and the others are listed") {
  const std::string contents = ",day,a,ok,b\n0,Mon,1,True,2\n1,Tue,3,FALSE,4\n";
  const data::Table all = read(contents);
  CHECK(all.skipped == Names{"", "day"});
  test::require_close(all.column("ok"), {1, 0});
  REQUIRE_ERROR(all.column("day"), "'day'", "left out");
  test::require_close(read(contents, {.columns = {"b", "", "a"}}).values, {2, 0, 1, 4, 1, 3});
  REQUIRE_INPUT_ERROR(read(contents, {.columns = {"A"}}), "no column \"A\"", "\"day\", \"a\"");
  REQUIRE_INPUT_ERROR(read(contents, {.columns = {"day"}}), "line 2, column \"day\": \"Mon\"");
  REQUIRE_INPUT_ERROR(read("a,a\n1,2\n", {.columns = {"a"}}), "2 columns named \"a\"");
}

TEST_CASE("csv: a header is found, or asked about") {
  CHECK(read("5,2\n3,4\n").columns == Names{"0", "1"});
  CHECK(read("cat,5\ndog,4\n").values.shape() == Shape{2, 1});
  CHECK(read("a,b\n").values.shape() == Shape{0, 2});
  CHECK(read("wind speed\n1.5\n2\n").columns == Names{"wind speed"});
  test::require_close(read(",0,1\n0,5,6\n1,7,8\n").values, {5, 6, 7, 8});
  test::require_close(read("id,0,1\n9,5,6\n").values, {9, 5, 6});
  for (const std::string contents : {"0,1,2\n5,6,7\n", "0\n5\n", "town,2020,2021\nRome,5,6\n", "1.5,oops\n2.5,3\n"}) {
    REQUIRE_INPUT_ERROR(read(contents), "line 1", "set .header");
    CHECK(read(contents, {.header = true}).values.size(0) == 1);
  }
  const std::string spectra = ",400,450\n0,5,6\n1,7,8\n";
  REQUIRE_INPUT_ERROR(read(spectra, {.missing = NAN}), "line 1", "empty first cell", "set .header");
  test::require_close(read(spectra, {.header = true}).values, {5, 6, 7, 8});
  CHECK(read(spectra, {.missing = NAN, .header = false}).values.shape() == Shape{3, 3});
  CHECK(read("0,1,2\n5,6,7\n", {.header = false}).values.size(0) == 2);
  REQUIRE_INPUT_ERROR(read("x\n1,5\n2,5\n"), "1 names", "2 cells", ".delimiter");
  test::require_close(read("x\n1,5\n2,5\n", {.delimiter = ';'}).values, {1.5, 2.5});
  test::require_close(read("made,2024\r\nby,me\r\na,b\r\n1,2\r\n", {.skip_lines = 2}).values, {1, 2});
  REQUIRE_INPUT_ERROR(read("a,b\nkg,m\n1,2\n"), "line 2, column \"a\": \"kg\"");
}

TEST_CASE("csv: an ambiguous decimal mark is asked about") {
  test::require_close(read("a,b\n1.234,5\n").values, {1.234, 5});
  REQUIRE_INPUT_ERROR(read("a;b\n5;1.234\n"), "line 2, column \"b\": \"1.234\"", "set .decimal");
  REQUIRE_INPUT_ERROR(read("a,b\n5,\"1,234\"\n"), "\"1,234\"", "set .decimal");
  test::require_close(read("a;b\n5;1.234\n", {.decimal = ','}).values, {5, 1234});
  test::require_close(read("a;b\n5;1.234\n", {.decimal = '.'}).values, {5, 1.234});
  test::require_close(read("a;b\n5;1.234\n0,5;1\n").values, {5, 1234, 0.5, 1});
  REQUIRE_INPUT_ERROR(read("a;b\n1.5;1\n1;2,5\n"), "line 3", "\"2,5\"", "\"1.5\" in line 2");
  REQUIRE_INPUT_ERROR(read("a;b\n1.5;1\n", {.decimal = ','}), "\"1.5\"", "decimal mark ','");
}

TEST_CASE("csv: missing values are never dropped or invented") {
  for (const std::string contents : {"a,b\n1,\nNA,4\n", "a,b\n1,#N/A\n\"\",4\n"}) {
    REQUIRE_INPUT_ERROR(read(contents), "line 2, column \"b\"", "set .missing");
    test::require_close(read(contents, {.missing = NAN}).values, {1, NAN, NAN, 4});
  }
  REQUIRE_INPUT_ERROR(read("a\n1\n\n3\n"), "line 3", "set .missing");
  test::require_close(read("a\n1\n\n3\n\n", {.missing = -1}).values, {1, -1, 3});
  test::require_close(read("a\r\r\n1\r\r\n3\r\r\n").values, {1, 3});
  test::require_close(read("a,b\n1,2\n,\n3,4\n", {.missing = 0}).values, {1, 2, 0, 0, 3, 4});
  test::require_close(read("a,b\nnan,-inf\n").values, {NAN, -HUGE_VAL});
}

TEST_CASE("csv: values must fit the dtype") {
  CHECK(read("a\n9007199254740993\n2.0\n", {.dtype = DType::i64}).values.to_vector<int64_t>() ==
        std::vector<int64_t>{9007199254740993, 2});
  REQUIRE_INPUT_ERROR(read("a\n1.5\n", {.dtype = DType::i64}), "\"1.5\"", "i64");
  REQUIRE_INPUT_ERROR(read("a\n256\n", {.dtype = DType::u8}), "\"256\"", "u8");
  REQUIRE_INPUT_ERROR(read("a\n1e39\n"), "too large for f32");
  REQUIRE_INPUT_ERROR(read("a\n1e999\n", {.dtype = DType::f64}), "too large for f64");
  test::require_close(read("a\n65519\n1e-999\n", {.dtype = DType::f16}).values, {65504, 0});
  REQUIRE_INPUT_ERROR(read("a\n65520\n", {.dtype = DType::f16}), "too large for f16");
  REQUIRE_ERROR(read("a\n1\n", {.dtype = DType::i64, .missing = NAN}), ".missing", "i64");
}

TEST_CASE("csv: a malformed table is refused at its place") {
  REQUIRE_INPUT_ERROR(read("a,b\n1,2\n3\n"), "table.csv", "line 3", "1 cells", "2 columns");
  REQUIRE_INPUT_ERROR(read("a,b\n1,2\n3,4\n5,6,7\n"), "line 4", "3 cells");
  REQUIRE_INPUT_ERROR(read("a,b\n1,2\n3,4x\n"), "line 3, column \"b\": \"4x\"");
  REQUIRE_INPUT_ERROR(read("a,b\n1,2%\n3,$4\n"), "line 2, column \"b\": \"2%\"");
  REQUIRE_INPUT_ERROR(read("1,5 -2,5\n3,5 -4,5\n"), "\"5 -2\"", ".delimiter");
  REQUIRE_INPUT_ERROR(read("a,b\nx,2\ny,3\nTotal,5\n"), "line 4", "sums");
  REQUIRE_INPUT_ERROR(read("item,b\nbeds,2\n# of rooms,3\n"), "line 3", "\"# of rooms\"", "comment");
  REQUIRE_INPUT_ERROR(read("a,b\n" + std::string(1U << 20U, ',')), "line 2", "1048576 cells");
  REQUIRE_INPUT_ERROR(read("a,b\n1,\"2\n"), "line 2", "never closed");
  REQUIRE_INPUT_ERROR(read("a,b\nx,y\n"), "no column of numbers");
  REQUIRE_INPUT_ERROR(read("\n"), "no rows");
  REQUIRE_INPUT_ERROR(read(std::string("\xFF\xFE"
                                       "1\0",
                                       4)),
                      "UTF-16");

  const test::TempDir folder;
  test::write_file(folder.path() / "large.csv", "");
  std::filesystem::resize_file(folder.path() / "large.csv", (1U << 28U) + 1);
  REQUIRE_INPUT_ERROR(data::read_csv(folder.path() / "large.csv"), "268435456");
}

TEST_CASE("csv: random tables in random dialects are read exactly") {
  std::mt19937 random(1);
  const auto pick = [&](const Names& choices) { return choices[random() % choices.size()]; };
  for (int round = 0; round < 300; ++round) {
    const int64_t rows = 2 + random() % 4;
    const int64_t columns = 2 + random() % 4;
    const std::string delimiter = pick({",", ";", "\t", "|"});
    const std::string end = pick({"\n", "\r\n", "\r"});
    const char decimal = pick({".", ","}).front();
    const std::string quote = delimiter.front() == decimal ? "\"" : pick({"", "\""});
    const std::string label = pick({"", "2024-05-06 07:08:09", "\"a,b;c\"", "5/6/2024"});
    const std::string prefix = label.empty() ? "" : label + delimiter;
    std::string contents = pick({"", "\xEF\xBB\xBF"});
    if (random() % 2 == 0) {
      for (int64_t column = label.empty() ? 1 : 0; column < columns; ++column) contents += "name" + delimiter;
      contents += "last" + end;
    }
    const Tensor values = randn({rows, columns}, {.dtype = DType::f64}) * pow(10.0, randint(-9, 9, {rows, columns}));
    int64_t count = 0;
    for (const double value : values.to_vector<double>()) {
      std::string cell = detail::text("{0}{1}{0}", quote, value);
      std::replace(cell.begin(), cell.end(), '.', decimal);
      contents += (count % columns == 0 ? prefix : delimiter) + cell;
      if (++count % columns == 0) contents += end;
    }
    INFO(contents);
    test::require_close(read(contents, {.dtype = DType::f64}).values, values, {.atol = 0});
  }
}

}  // namespace csv_test
