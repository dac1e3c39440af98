"""Each path through mutkern still gives the result that tests/pins.py recorded."""

import pins
import pytest

SLOW = [pytest.param(pin, marks=pytest.mark.slow) for pin in pins.SLOW]


@pytest.mark.parametrize("pin", [*pins.QUICK, *SLOW], ids=lambda pin: pin.__name__)
def test_the_result_is_the_pinned_one(pin, tmp_path):
    assert pins.portable(pin(tmp_path)) == pins.pinned(pin.__name__)
