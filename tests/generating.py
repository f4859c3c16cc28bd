"""The helpers with which models/test_generating.py runs the fused step in the emulator, for other tests."""

import runpy

from support import ROOT

_names = runpy.run_path(str(ROOT / "tests" / "models" / "test_generating.py"))
Emulated, build, generate, padded = (_names[name] for name in ("Emulated", "build", "generate", "padded"))
