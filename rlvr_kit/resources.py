"""Where the notebooks and the data are: inside an installed package, or beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent

DATA = _ROOT / "data"
NOTEBOOKS = _ROOT / "notebooks"
CHECKOUT = None if _ROOT == _PACKAGE else _ROOT
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
