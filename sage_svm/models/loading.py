"""Loading saved models."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from sage_svm.kernels import Kernel
from sage_svm.models import restore
from sage_svm.models.base import Model
from sage_svm.models.encoder_serialization import SuppliedObjects
from sage_svm.models.libsvm_format import LibsvmModel
from sage_svm.utils.files import PathLike
from sage_svm.utils.progress import track_progress


@track_progress("loading")
def load_model(
    path: PathLike,
    kernel: Kernel | Callable[..., object] | None = None,
    objects: Iterable[object] | None = None,
) -> Model | LibsvmModel:
    """
    Read a file written by ``model.save``, or by LIBSVM's ``svm-train``. No code in it is run.

    INPUT:

    - ``kernel`` -- for a model of a ``FeatureKernel`` or a ``FunctionKernel``, that kernel again,
      or just its one function
    - ``objects`` -- for a ``FunctionKernel``, the training objects, unless they were numbers,
      strings, or tuples and lists of those

    EXAMPLES::

        sage: from sage_svm import *
        sage: model = ClassificationProblem([[0], [3]], ['no', 'yes']).solve(exact=True)
        sage: path = tmp_filename()
        sage: model.save(path)
        sage: load_model(path) == model
        True
    """
    file = Path(path).expanduser()
    if file.suffix == ".sobj":
        raise ValueError(
            f"{file.name} is a Sage object file, which can run code; use Sage's load()"
        )
    data = file.read_bytes()
    if b"svm_type" in data[:12]:
        return LibsvmModel(data.decode("utf-8-sig", "replace"), file.name)
    return restore(data, file.name, SuppliedObjects(kernel, objects))
