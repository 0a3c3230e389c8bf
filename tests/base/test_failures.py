"""An exception that is carried to another process."""

import copyreg
import gc
import pickle
import traceback
import weakref

import pytest
from tblib import pickling_support

from anabranch.base.failures import Failure


class Refused(Exception):
    pass


class Variable:
    pass


def refuse():
    raise Refused("no") from KeyError(1)


def failure_of(function):
    with pytest.raises(Refused) as caught:
        function()
    return Failure.of(caught.value, pickle)


@pytest.fixture(params=["plain", "with tblib, as after importing Dask"])
def no_collector(request):
    if request.param != "plain":
        pickling_support.install(Refused)
    gc.disable()
    yield
    gc.enable()
    copyreg.dispatch_table.pop(Refused, None)


def test_it_keeps_no_variable_of_its_callers_alive(no_collector):
    """A promise that is kept alive would hide its error from operators."""

    def carry():
        variable = Variable()
        return weakref.ref(variable), Failure.of(raised, pickle).exception(pickle)

    raised = failure_of(refuse).exception(pickle)
    variable, error = carry()
    assert variable() is None
    assert (type(error), error.args, type(error.__cause__)) == (Refused, ("no",), KeyError)


def test_it_can_be_read_without_tblib(no_collector):
    assert b"tblib" not in failure_of(refuse).whole


def test_its_traceback_shows_the_lines_and_underlines_nothing():
    lines = "".join(traceback.format_exception(failure_of(refuse).exception(pickle))).splitlines()
    assert lines[-3].endswith("in refuse")
    assert lines[-2].strip() == 'raise Refused("no") from KeyError(1)'
