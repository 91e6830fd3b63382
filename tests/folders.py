"""Where the tests' own files are."""

from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent
STORED = TESTS / "stored"
INSTALLED = TESTS / "stand_ins" / "site-packages"  # stand-ins for libraries, which count as installed
