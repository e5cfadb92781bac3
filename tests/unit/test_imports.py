"""The layers are import-linter's to check. This is for the modules within one."""

import graphlib
import importlib

import grimp

from goodput.utils.imports import after_import


def test_no_module_imports_itself_through_others_even_inside_a_function():
    graph = grimp.build_graph("goodput", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_every_watcher_of_a_module_hears_of_its_import(tmp_path, monkeypatch):
    (tmp_path / "watched_twice.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    heard = []
    after_import("watched_twice", lambda: heard.append(1))
    after_import("watched_twice", lambda: heard.append(2))
    importlib.import_module("watched_twice")
    assert heard == [1, 2]
