from tests.released.public_api import pinned, present


def test_every_released_name_argument_flag_and_recipe_is_still_there():
    assert sorted(pinned() - present()) == [], "programs rely on these; keep them working"


def test_what_is_new_is_pinned_too():
    assert sorted(present() - pinned()) == [], "run `python -m tests.released.public_api`, and check what it adds"
