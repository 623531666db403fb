import subprocess
import sys
import zipfile

from tests import ROOT


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    files = (path for path in ROOT.glob("triolet/**/*.*") if "__pycache__" not in path.parts)
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("triolet/")}
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
