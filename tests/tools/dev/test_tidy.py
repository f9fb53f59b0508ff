import json
import tempfile
import unittest
from pathlib import Path

from tidy import JoinedSources, read_units


class JoinedSourcesTest(unittest.TestCase):
    joined = JoinedSources({"a.cpp": "#include <map>\nint a;\n", "b.cpp": "#include <map>\n#include <set>\nint b;"})

    def test_an_include_stands_once_and_lines_keep_their_numbers(self):
        self.assertEqual(self.joined.text, "#include <map>\nint a;\n\n#include <set>\nint b;\n")

    def test_findings_name_the_source(self):
        report = "/tmp/j.cpp:5:1: error: one\n/tmp/j.cpp:2:4: note: two\nc.h:2:1: note: three"
        expected = "b.cpp:3:1: error: one\na.cpp:2:4: note: two\nc.h:2:1: note: three"
        self.assertEqual(self.joined.locate(report, "/tmp/j.cpp"), expected)


class UnitsTest(unittest.TestCase):
    def test_a_batch_stands_for_its_sources(self):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder).resolve()
            build = root / "build"
            (build / "batches").mkdir(parents=True)
            (build / "batches/nn.cpp").write_text("#include <nn/a.cpp>\n#include <nn/b.cpp>\n")
            files = [build / "batches/nn.cpp", build / "generated.cpp", root / "nn/b.cpp", root / "nn/c.cpp"]
            entries = [{"file": str(file), "directory": str(build), "command": "true -DX -O2"} for file in files]
            (build / "compile_commands.json").write_text(json.dumps(entries))
            units = [(unit.sources, unit.flags) for unit in read_units(root, build) if unit.sources]
        self.assertEqual(units, [(["nn/a.cpp", "nn/b.cpp"], ["-DX"]), (["nn/c.cpp"], ["-DX"])])
