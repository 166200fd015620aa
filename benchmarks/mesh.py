"""The bytes that devices exchange in a step, read from the compiled program.

python -m benchmarks.mesh [--devices 4] [--rows 100001]
"""

import argparse
import math
import re
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

from numpyro_natgrad import NatGradSVI, sharding
from numpyro_natgrad.core.loop import CAPACITY

KINDS = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
COLLECTIVE = re.compile(rf" = (?P<results>.+?) (?P<kind>{KINDS})(-start)?\(")
ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")
CALLED = re.compile(r"(?:body|condition|calls|to_apply|_computations?)=(\{.*?\}|%[\w.-]+)")
TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Exchange(NamedTuple):
    kind: str
    size: int  # the bytes of its result on each device
    count: int  # how often it runs, if every branch is taken and every open-ended loop runs once


def compiled_step(svi, state, *data):
    """The program that `run` compiles for these data."""
    with sharding.scope(svi.mesh):
        program, inputs = svi._prepare_for(state, data, {})
        laid_out = state, sharding.split_rows(inputs, svi.mesh)
        return program.advance.outermost.lower(*laid_out, 1, CAPACITY, False).compile()


def exchanges(hlo):
    """The collectives of a compiled program's text."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

    def within(name, count):
        for line in bodies[name].splitlines():
            if found := COLLECTIVE.search(line):
                size = sum(_size(*array) for array in ARRAY.findall(found["results"]))
                yield Exchange(found["kind"], size, count)
            trips = int(found[1]) if (found := TRIPS.search(line)) else 1
            for called in re.findall(r"%[\w.-]+", " ".join(CALLED.findall(line))):
                yield from within(called, count * trips)

    return list(within(re.search(r"^ENTRY (%\S+)", hlo, re.M)[1], 1))


def _size(bits, shape):
    return int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)


def logistic(x, y, batch=None):
    w = numpyro.sample("w", dist.Normal(0, 3).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(x), subsample_size=batch):
        x, y = numpyro.subsample(x, event_dim=1), numpyro.subsample(y, event_dim=0)
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def grouped(group, y, groups=1000):
    scale = numpyro.sample("scale", dist.HalfNormal(1))
    with numpyro.plate("groups", groups):
        effects = numpyro.sample("effects", dist.Normal(0, scale))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=effects[group]), obs=y)


def problems(rows):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((rows, 50)), rng.integers(2, size=rows)
    dense = AutoMultivariateNormal
    yield "logistic, 10 columns, dense", logistic, dense, (x[:, :10], y)
    yield "logistic, 50 columns, dense", logistic, dense, (x, y)
    yield "the same, batches of 1,000", partial(logistic, batch=1000), dense, (x, y)
    group, even = rng.integers(1000, size=rows), rows - rows % jax.device_count()
    yield "1,000 groups, diagonal, rows that divide", grouped, AutoNormal, (group[:even], y[:even])
    yield "the same, rows that do not", grouped, AutoNormal, (group, y)
    yield (
        "logistic, 50 columns, 1,000 rows closed over",
        partial(logistic, x[:1000], y[:1000]),
        dense,
        (),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--rows", type=int, default=100_001)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.devices)
    jax.config.update("jax_enable_x64", True)
    mesh = jax.make_mesh((options.devices,), ("rows",))
    print("| model and guide | data on a device | collectives | bytes | largest | kinds |")
    print("|---|--:|--:|--:|--:|---|")
    for name, model, family, data in problems(options.rows):
        svi = NatGradSVI(model, family(model), mesh=mesh)
        state = svi.init(jax.random.key(0), *data)
        found = exchanges(compiled_step(svi, state, *data).as_text())
        shares = jax.tree.leaves(sharding.split_rows(data, svi.mesh))
        figures = (
            sum(share.addressable_shards[0].data.nbytes for share in shares),
            sum(each.count for each in found),
            sum(each.count * each.size for each in found),
            max(each.size for each in found),
        )
        kinds = ", ".join(sorted({each.kind for each in found}))
        print(f"| {name} | {' | '.join(f'{n:,}' for n in figures)} | {kinds} |", flush=True)


if __name__ == "__main__":
    main()
