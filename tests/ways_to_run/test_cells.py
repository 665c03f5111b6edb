"""With one more line, a notebook's cell runs as a stage and still shows what it would have shown."""

import ast
import textwrap

import pytest

from support import notebook
from vacate._notebook import names


@pytest.fixture
def cell(gpu):
    with notebook() as run:
        assert run("%load_ext vacate") == ""
        yield run


def kinds(cell):
    """What the last cell has shown, apart from text, in the order of its richest forms."""
    return [max(one["data"], key=lambda kind: kind != "text/plain") for one in cell.shown if "data" in one]


def test_names_go_in_and_come_back_and_the_memory_is_free(gpu, cell):
    gpu.set(release_lag_ms=200)
    cell("""
        import os, threading, simgpu
        rows, unused, model, stale = [1, 2], threading.Lock(), threading.Lock(), "old"
        class Box: pass
        def scaled(row): return row * factor
    """)
    printed = cell("""
        %%vacate vectors, box pid --gpu-memory 8GiB
        import os
        model = simgpu.allocate("4GiB")
        factor, stale, pid = 10 * bool(model), "new", os.getpid()
        vectors, box = [scaled(row) for row in rows], Box()
    """)
    assert printed == "" and gpu.used() == 0
    assert cell("print(vectors, type(box) is Box, pid != os.getpid())") == "[10, 20] True True\n"
    assert "'factor' is not defined: it stayed behind in the stage of cell [3]" in cell("scaled(1)")
    assert "_vacate_earlier['stale']" in cell("stale") and cell("print(_vacate_earlier['stale'])") == "old\n"
    cell("%%vacate\nprint(model)")
    assert "`%%vacate model`" in cell.traceback
    assert "'unused'" in cell("%%vacate\nprint(unused)") and "direct.py" not in cell.traceback
    cell("table, limit = {}, 1; from math import sqrt as f")
    printed = cell("%%vacate\nfrom math import cos as f\nimport os\nrows.append(3); table['a'] = eval('@limit'[1:])")
    assert printed == "" and cell("_ = os; print(rows, table)") == "[1, 2, 3] {'a': 1}\n"
    assert "stayed behind" in cell("f")
    assert "never mentions it" in cell("%%vacate vectros\nvectors = 1")
    assert "not a size" in cell("%%vacate --gpu-memory lots\n1")

    gpu.set(hold_release=1)
    assert "MemoryNotReleasedError" in cell("%%vacate vectors --release-timeout 0\nvectors = simgpu.allocate('1GiB')")
    assert cell("print(vectors)") == "[10, 20]\n"


def test_an_object_that_a_cell_changes_comes_back_or_stays_behind(cell):
    cell("import threading, duckdb, pandas, sklearn.dummy; alias = model = sklearn.dummy.DummyRegressor(); held = []")
    cell("orders = pandas.DataFrame({'a': [2, 4]})")
    assert not cell("""
        %%vacate
        model.fit([[0], [1]], duckdb.sql("select a from orders").df().a)
        held.append(threading.Lock())
    """)
    assert cell("print(model.predict([[0]]), alias is model)") == "[3.] True\n"
    assert "stayed behind" in cell("held")


def test_all_that_a_cell_shows_is_shown(cell):
    cell("from IPython.display import HTML; import matplotlib.pyplot as plt; plt.rcParams['lines.linewidth'] = 7")
    cell("word = 'there'; seconds = 0")
    printed = cell("""
        %%vacate
        import pandas as pd
        from tqdm.notebook import tqdm
        print("before"); display(HTML("<b>bold</b>")); print("after")
        !echo hello $word
        %time total = seconds + 1
        for _ in tqdm(range(3)): pass
        print("width", plt.plot([1, 2])[0].get_linewidth())
        pd.DataFrame({"price": [total]})
    """)
    assert kinds(cell) == ["text/html", "image/png", "text/html"] and "execution_count" in cell.shown[-2]
    for part in ("before\n<b>bold</b>after\n", "hello there", "Wall time", "3/3", "width 7.0", "<th>price</th>"):
        assert part in printed
    assert cell("%%vacate\nHTML('quiet');") == ""

    printed = cell("""
        import vacate
        @vacate.stage
        def show():
            display(HTML("<i>from a stage</i>"), display_id=True).update(HTML("<i>again</i>"))
            plt.plot([1, 2]); plt.show()
        show()
    """)
    assert printed == "<i>from a stage</i><i>again</i>" and kinds(cell)[2:] == ["image/png"]


def test_a_traceback_points_at_the_cells_own_lines_and_an_interrupt_tears_down(gpu, cell):
    assert cell("%%vacate\n\ndef half(n):\n    return n / 0\nhalf(1)").startswith("ZeroDivisionError")
    assert "Cell In[2], line 5" in cell.traceback and "----> 4     return n / 0" in cell.traceback
    assert "vacate/" not in cell.traceback
    cell("%%vacate\nx = 1\nx x")
    assert "line 3" in cell.traceback and "SyntaxError" in cell.traceback and "vacate/" not in cell.traceback

    gpu.set(release_lag_ms=200)
    holding = "%%vacate\nimport simgpu, time\nsimgpu.allocate('4GiB'); print('holding'); time.sleep(600)"
    assert "KeyboardInterrupt" in cell(holding, interrupt_at="holding") and gpu.used() == 0
    cell("import vacate; session = vacate.stage(dict).session(a=1); model = session.open()")
    assert cell("print(model.get('a'), len(vacate.release()), session.report.verdict)") == "1 1 released\n"
    cell("import time; slow = vacate.stage(lambda: lambda: (print('holding'), time.sleep(600))).session().open()")
    assert "KeyboardInterrupt" in cell("slow()", interrupt_at="holding")
    assert "is closed" in cell("slow()") and cell("vacate.release();") == ""


@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("m = load(a); m.fit(b)", "load a b"),
        ("m = m.to(d)", "m d"),
        ("n += 1; t[k] = 2; del u", "n t k u"),
        ("if c:\n  x = y = 1\nelse:\n  x = 2\nx + y", "c y"),
        ("for i in xs:\n  last = i\nlast", "xs last"),
        ("with opened as f:\n  text = f.read()\ntext", "opened"),
        ("try:\n  import a.b\nexcept E as e:\n  a = e\na", "E"),
        ("[row * k for row in rows]", "k rows"),
        ("def f(x): return g(x) * m\ndef g(x): return x\nm = 1\nf(2)", ""),
        ("def f(): return m\nf()\nm = 1", "m"),
        ("class A(B):\n  size = n\n  def copy(self): return A()", "B n"),
    ],
)
def test_a_cell_needs_only_what_it_may_read_before_setting_it(code, needed):
    assert names.needed_by(ast.parse(textwrap.dedent(code))) == set(needed.split())
