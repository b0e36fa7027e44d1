"""Both encoders give the bytes from which the decoder read their arrays."""

import random
import struct

import pytest

from asyncexec.postgres.codec import oids
from asyncexec.postgres.codec.decoder import new_decoder
from asyncexec.postgres.protocol import messages
from asyncexec.server.wire.binary.containers import sized
from asyncexec.server.wire.encoder import Field, new_encoder
from asyncexec.server.wire.encoder.plain import PlainEncoder
from asyncexec.values.printing import Style
from tests.support import random_values
from tests.support.raw_client import message
from tests.support.soak import SOAKING
from tests.support.wire import answer, logged_in, simple_answer

BUILT_IN = [name for name in random_values.ALL if not name.startswith(("tier", "percent"))]
ZONES = ["UTC", "America/St_Johns", "Asia/Kolkata", "Europe/Dublin", "<+0530>-05:30"]


@pytest.fixture
async def direct(cluster, server):
    async with logged_in(cluster.dsn("oracle")) as client:
        yield client


def data_row(values):
    return message(b"D", len(values).to_bytes(2) + b"".join(map(sized, values)))


async def check(client, sql, zones=("UTC",)):
    _, _, described, sent = await answer(client, sql, binary=True)
    types = [oids.TypeNames().resolve(field.type_oid, field.typmod) for field in described]
    decoder, data = new_decoder(types), b"".join(map(data_row, sent))
    assert decoder.feed(data, 0) == len(data)
    arrays = [array[3:] for array in decoder.take()]  # a slice, as a row limit makes

    def compare(expected, binary, style):
        fields = [Field(t, binary, oids.element_oid(t.element or t)) for t in types]
        for encoder in (new_encoder(fields, style), PlainEncoder(fields, style)):
            ours, start = encoder.encode(arrays, len(sent) - 3), 0
            for row in expected[3:]:
                end = start + 1 + int.from_bytes(ours[start + 1 : start + 5])
                assert messages.read_row(ours[start + 5 : end]) == row
                start = end
            assert ours == b"".join(map(data_row, expected[3:]))

    compare(sent, True, Style())
    for zone in zones:
        await simple_answer(client, f"SET TimeZone = '{zone}'")
        compare((await answer(client, sql)).rows, False, Style(zone))


@pytest.mark.parametrize("seed", range(40 if SOAKING else 1))
async def test_random_values_of_every_decoded_type(direct, seed):
    await check(direct, random_values.table(random.Random(seed), BUILT_IN, 40), ZONES)


@pytest.mark.parametrize("seed", range(200 if SOAKING else 1))
async def test_floats_take_their_shortest_form(direct, seed):
    rng = random.Random(seed)

    def floats(code, exponents):
        size = struct.calcsize(code)
        values = [struct.unpack(code, rng.randbytes(size))[0] for _ in range(500)]
        values += [2.0 ** rng.randrange(*exponents) for _ in range(500)]
        values += [float(f"{rng.randrange(1000)}e{rng.randrange(-8, 30)}") for _ in range(500)]
        return f"unnest('{{{','.join(map(repr, values))}}}'::float{size}[])"

    await check(direct, f"SELECT {floats('d', (-1074, 1024))}, {floats('f', (-149, 128))}")
