"""Only the tracing thread's warnings belong to the operator that is being traced."""

import threading
import warnings

import pytest

from jitnb.recording import operator_warnings


def test_another_threads_warning_is_given_again_and_not_kept():
    with pytest.warns(UserWarning, match="theirs") as shown, operator_warnings.collected() as caught:
        warnings.warn("ours", stacklevel=1)
        thread = threading.Thread(target=warnings.warn, args=("theirs",))
        thread.start()
        thread.join()
    assert [str(each.message) for each in caught] == ["ours"] and len(shown) == 1


def test_another_threads_warning_during_a_trial_is_not_the_operators():
    with pytest.warns(UserWarning, match="theirs") as shown, operator_warnings.collected() as caught:  # noqa: SIM117
        with operator_warnings.collected() as in_trial:
            thread = threading.Thread(target=warnings.warn, args=("theirs",))
            thread.start()
            thread.join()
    assert not caught and not in_trial and len(shown) == 1
