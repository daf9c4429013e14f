import gc
import signal
import time

import pytest

from coherl.support import signals


def test_a_signal_that_lands_in_a_gc_callback_still_stops():
    def callback(phase, info):
        gc.callbacks.remove(callback)
        signal.raise_signal(signal.SIGTERM)

    def work():
        gc.callbacks.append(callback)
        gc.collect()
        time.sleep(5)

    with pytest.raises(signals.Stopped) as stop, signals.stopping():
        work()
    assert stop.value.signal_number == signal.SIGTERM


def test_a_second_signal_does_not_break_the_clean_up():
    cleaned = []

    def work():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGTERM)
            cleaned.append(True)

    with pytest.raises(signals.Stopped), signals.stopping():
        work()
    assert cleaned
