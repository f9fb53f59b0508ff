"""The include checker, on small made-up projects."""

import unittest

from layers import IncludeGraph

PROJECT = {
    "tessera.h": '#include "nn/linear.h"',
    "nn/linear.h": '#include <vector>\n#include "../core/shape.h"',
    "core/shape.h": '#include "dtype.h"',
    "core/dtype.h": "#include <cstdint>",
    "core/fail.h": '#include <fmt/core.h>\n#include "core/shape.h"',
    "core/cpu/map.cpp": '#include "core/fail.h"\n// #include "nn/linear.h"',
    "optim/sgd.h": '#include "nn/linear.h"',
    "data/loader.h": "",
    "tools/cli/main.cpp": '#include "optim/sgd.h"\n#include "tessera.h"',
    "tests/support/test.h": '#include "optim/sgd.h"',
    "examples/first.cpp": "#include <tessera/tessera.h>",
}


class LayersTest(unittest.TestCase):
    def test_a_project_that_keeps_the_rules_has_no_problems(self) -> None:
        self.assertEqual(IncludeGraph(PROJECT).problems(), [])

    def test_public_headers_are_those_that_the_umbrella_reaches(self) -> None:
        public = IncludeGraph(PROJECT).reachable(["tessera.h"])
        self.assertEqual(public, {"tessera.h", "nn/linear.h", "core/shape.h", "core/dtype.h"})

    def test_each_broken_rule_is_reported_at_its_line(self) -> None:
        cases = [
            ("core/cpu/map.cpp", '#include "nn/linear.h"', "core/ may only include core/"),
            ("core/cpu/map.cpp", '  #  include "../../nn/linear.h"', "core/ may only"),
            ("core/cpu/map.cpp", "#include <tessera/nn/linear.h>", "core/ may only"),
            ("core/cpu/map.cpp", '#include "tessera.h"', "core/ may only"),
            ("data/loader.h", '#include "optim/sgd.h"', "data/ may only"),
            ("optim/sgd.h", '#include "data/loader.h"', "optim/ may only"),
            ("tools/cli/main.cpp", '#include "tests/support/test.h"', "tools/ may only"),
            ("core/shape.h", '#include "core/dtype.h"', "by relative path"),
            ("core/dtype.h", "#include <Eigen/Core>", "standard library"),
            ("core/dtype.h", "#include <cuda_runtime.h>", "standard library"),
            ("core/dtype.h", '#include "mpi.h"', "standard library"),
            ("examples/first.cpp", '#include "core/fail.h"', "as users do"),
        ]
        for path, line, message in cases:
            with self.subTest(path=path, line=line):
                problems = IncludeGraph(PROJECT | {path: f"// A comment.\n{line}"}).problems()
                self.assertEqual(len(problems), 1, problems)
                self.assertTrue(problems[0].startswith(f"{path}:2: "), problems[0])
                self.assertIn(message, problems[0])

    def test_an_internal_header_becomes_public_when_a_public_one_includes_it(self) -> None:
        problems = IncludeGraph(PROJECT | {"core/dtype.h": '#include "fail.h"'}).problems()
        self.assertEqual([problem.split(": ")[0] for problem in problems], ["core/fail.h:1", "core/fail.h:2"])
