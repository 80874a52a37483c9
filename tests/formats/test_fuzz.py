import re
import subprocess
import sys
from pathlib import Path


def test_a_damaged_file_gives_a_result_or_a_checkpoint_error():
    command = [sys.executable, "-m", "tests.formats.fuzz", "3000"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    read, refused = map(int, re.findall(r"\d+", done.stdout))
    assert read > 100 and refused > 1500
