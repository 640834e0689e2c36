"""For each line of input, read and decode every JPEG in a folder, and print the seconds taken."""

import sys
import time
from pathlib import Path

from PIL import Image

paths = [str(path) for path in sorted(Path(sys.argv[1]).glob("*/*"))[:8]]
for _ in sys.stdin:
    began = time.perf_counter()
    for path in paths:
        with open(path, "rb") as file:
            Image.open(file).convert("RGB").resize((224, 224))
    print(time.perf_counter() - began, flush=True)
