import inspect
import subprocess
import sys

from tests import api_reference


def test_public_names_and_signatures_are_as_pinned():
    assert api_reference.signatures().splitlines() == api_reference.PINNED.read_text().splitlines()


def test_the_reference_is_up_to_date():
    assert api_reference.reference() == api_reference.REFERENCE.read_text(), "run `make docs`"


def test_everything_public_is_described():
    assert [name for name, value in api_reference.public_objects() if not inspect.getdoc(value)] == []


def test_optional_dependencies_load_only_when_used():
    program = (
        "import sys, flash_data as fd\n"
        "assert 'torch' not in sys.modules\n"
        "fd.Loader, fd.WebDataset, fd.Mix, fd.Stream, fd.vision.Detection()\n"
        "fd.Mix([fd.Stream(range(3)), fd.as_source([1]).map(abs)]).filter(bool).cache()\n"
        "fd.pack, fd.events, fd.episodes, fd.dali\n"
        "optional = {'av', 'datasets', 'h5py', 'numba', 'nvidia.dali', 'pyarrow', 'torchvision'}\n"
        "print(*optional.intersection(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout.split()) == (0, []), result.stderr
