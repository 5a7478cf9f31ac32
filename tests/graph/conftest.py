import sys

import pytest


@pytest.fixture(autouse=True)
def seed_pytorch():
    """The tests of the builder and of saved models need no PyTorch."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
