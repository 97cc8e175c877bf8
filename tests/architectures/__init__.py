"""Compare a tiny model of every architecture that declares flash attention with the same model on eager attention."""

# The sweep runs without pytest, and it too needs Triton's interpreter switched on before Triton is imported.
from tests import conftest  # noqa: F401
