import unittest

from snippets import untraced_snippets

SOURCE = "int f() {\n  g(1,\n    2);  // why\n  h();\n  return 3;\n}\n"


def problems(code):
    return untraced_snippets({"page.md": f"Text\n\n```cpp\n{code}\n```\n"}, [SOURCE, "other();"])


class SnippetTest(unittest.TestCase):
    def test_spacing_comments_and_gaps_do_not_matter(self):
        self.assertEqual(problems("g(1, 2);  // another reason\n// ...\nreturn 3;"), [])

    def test_changed_code_is_named_by_its_line(self):
        self.assertEqual([problem[:10] for problem in problems("g(1, 3);")], ["page.md:3:"])

    def test_all_parts_come_from_one_source(self):
        self.assertEqual(len(problems("h();\n// ...\nother();")), 1)
