from tests.released.public_api import members, offered, pinned, reachable


def test_every_released_name_argument_flag_and_recipe_is_still_there():
    assert sorted(pinned() - reachable()) == [], "programs rely on these; keep them working"


def test_what_is_newly_offered_is_pinned_too():
    assert sorted(offered() - pinned()) == [], "run `python -m tests.released.public_api`, and check what it adds"


def test_a_method_may_move_to_a_base_class_but_not_change():
    class Before:
        def score(self, images, k=1): ...

    class Moved(Before): ...

    class Changed(Before):
        def score(self, k=1, images=None): ...

    released = set(members("A", Before))
    assert "A.score(1: k=1)" in released
    assert released <= set(members("A", Moved))
    assert released - set(members("A", Changed)) == {"A.score(0: images)", "A.score(1: k=1)"}
