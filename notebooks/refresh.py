"""Copies `first_cell.py` into every notebook. Colab opens a notebook without its neighbours."""

import json
import pathlib

HERE = pathlib.Path(__file__).parent


def refreshed(notebook: pathlib.Path) -> str:
    content = json.loads(notebook.read_text())
    first = next(cell for cell in content["cells"] if cell["cell_type"] == "code")
    first["source"] = (HERE / "first_cell.py").read_text().rstrip().splitlines(keepends=True)
    return json.dumps(content, indent=1, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    for path in HERE.glob("*.ipynb"):
        path.write_text(refreshed(path))
