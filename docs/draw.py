"""Run a page's code in docs/images, which redraws the pictures that it saves.

python docs/draw.py tutorial gallery dynamics particles
"""

import contextlib
import re
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent

for page in sys.argv[1:]:
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    with contextlib.chdir(DOCS / "images"):
        exec("".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)), {})
