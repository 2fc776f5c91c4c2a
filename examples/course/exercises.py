"""The one helper of the course: `with check():` turns the assertions of an exercise into a verdict."""

from contextlib import contextmanager


@contextmanager
def check():
    try:
        yield
    except AssertionError as error:
        print(f"Not yet: {str(error).strip()}")
    except Exception as error:
        print(f"Not yet. Your answer raised {type(error).__name__}: {error}")
    else:
        print("Correct.")
