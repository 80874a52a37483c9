"""Random mixes of everything that can be done to a session or a stream, against the eager model."""

import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrt
from tests.runtime.subjects import Memory, attend, sequence, smooth


class User:
    """One history of inputs and outputs, held by a session or by a lane."""

    def __init__(self, holder, given=(), got=()):
        self.holder, self.given, self.got = holder, list(given), list(got)


def play(plan, pool, rng, folder, draw, feed, feed_pool):
    users = [User(plan.session())]

    def pooled(user):
        return user.holder in pool.lanes

    def freeze(user):
        return pool.freeze(user.holder) if pooled(user) else user.holder.freeze()

    def move(user, holder):
        if pooled(user):
            pool.close(user.holder, **({"flush": False} if hasattr(pool, "push") else {}))
        user.holder = holder

    for turn in range(60):
        user = rng.choice(users)
        match rng.choice(
            ["feed"] * 6 + ["fork", "pickle", "bad", "join", "join", "leave"] if turn % 29 else ["disk"]
        ):
            case "feed" if pooled(user):
                given = {u: draw(rng) for u in users if u is user or (pooled(u) and rng.random() < 0.5)}
                outputs = feed_pool({u.holder: x for u, x in given.items()})
                for u, x in given.items():
                    u.given.append(x)
                    u.got.append(outputs[u.holder])
            case "feed":
                user.given.append(draw(rng))
                user.got.append(feed(user.holder, user.given[-1]))
            case "fork" if len(users) < 5:
                users.append(User(freeze(user).unfreeze(), user.given, user.got))
            case "pickle":
                move(user, plan.session(pickle.loads(pickle.dumps(freeze(user)))))
            case "disk":
                freeze(user).save(folder / "state")
                move(user, plan.restore(folder / "state"))
            case "bad":
                with pytest.raises(jaxrt.InputError, match="rank"):
                    feed_pool({user.holder: np.ones(2)}) if pooled(user) else feed(user.holder, np.ones(2))
            case "join" if len(pool.lanes) < pool.size:
                move(user, pool.open(freeze(user)))
            case "leave":
                move(user, freeze(user).unfreeze())
    return users


@pytest.mark.parametrize("seed", range(2))
def test_sessions_always_agree_with_the_eager_model(plan, seed, tmp_path):
    def draw(rng):
        return sequence(2, rng.randrange(999))[0]

    pool = plan.pool(3)
    for user in play(plan, pool, random.Random(seed), tmp_path, draw, jaxrt.Session.run, pool.run):
        eager = Memory()
        assert_allclose(user.got, [eager(x) for x in user.given], atol=1e-5)


@pytest.mark.parametrize(("model", "pulse", "capacity"), [(smooth, 2, None), (attend, 1, 256)])
def test_streams_always_agree_with_the_eager_model(model, pulse, capacity, tmp_path):
    def draw(rng):
        return sequence(rng.choice([0, 1, 1, 2, 3, 6]), rng.randrange(999))

    plan = jaxrt.Plan(model, "f32[1,T,3]").pulse("T", pulse, capacity)
    pool = plan.pool(3)
    for user in play(plan, pool, random.Random(pulse), tmp_path, draw, jaxrt.Stream.push, pool.push):
        tail = pool.close(user.holder) if user.holder in pool.lanes else user.holder.flush()
        want = model(np.concatenate(user.given, 1))
        assert_allclose(np.concatenate([*user.got, tail], 1), want, atol=1e-4)
