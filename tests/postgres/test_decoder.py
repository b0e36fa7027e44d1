"""Both decoders, on bytes that a real server sent."""

import random
import subprocess
import sys

import pytest

import asyncexec
from asyncexec.nodes import ForeignScan
from asyncexec.postgres.codec import decoder
from asyncexec.postgres.codec.decoder import _compiled, plain
from asyncexec.postgres.codec.decoder.contract import FULL_BYTES, CorruptData, ValueOutOfRange
from asyncexec.postgres.codec.python_values import columns_to_python
from asyncexec.postgres.protocol import batcher
from asyncexec.postgres.protocol.framing import Framer
from asyncexec.values.batch import Batch
from asyncexec.values.text import to_texts
from tests.support import random_values
from tests.support.servers import assert_same_rows

DECODERS = [_compiled.CompiledDecoder, plain.PlainDecoder]


class Collector:
    def __init__(self, decoder_class, columns):
        self.decoder = decoder_class([column.type for column in columns])
        self.columns = columns
        self.batches = []
        self.others = []

    def receive_rows(self, data, offset):
        if self.decoder.full:
            self.cut()
        return self.decoder.feed(data, offset)

    def receive_completions(self, data, offset):
        return offset

    def receive(self, kind, body):
        self.others.append(chr(kind))

    def cut(self):
        rows = self.decoder.rows
        arrays = self.decoder.take()
        for array in arrays:
            array.validate()
        self.batches.append(Batch(self.columns, arrays, rows))

    def finish(self):
        self.cut()
        return Batch.concat(self.batches)


def decode(decoder_class, columns, data):
    collector = Collector(decoder_class, columns)
    Framer(collector).feed(data)
    return collector


def exact(batch):
    return [to_texts(batch.vector(i)) for i in range(len(batch.columns))]


@pytest.fixture
def record(executor, monkeypatch):
    """Runs a query, and gives its columns and the DataRows that came over the wire."""
    chunks = []
    feed = batcher.Batcher.feed

    def recording(self, data, offset):
        end = feed(self, data, offset)
        chunks.append(data[offset:end])
        return end

    monkeypatch.setattr(batcher.Batcher, "feed", recording)

    async def run(sql):
        chunks.clear()
        result = await executor.run(ForeignScan("s0", sql))
        return result._columns, b"".join(chunks)

    return run


def test_the_compiled_decoder_is_the_one_in_use():
    assert isinstance(decoder.new_decoder([]), _compiled.CompiledDecoder)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.one_in(3)
async def test_both_agree_with_asyncpg_wherever_the_stream_is_cut(record, oracle, seed):
    rng = random.Random(seed)
    sql = random_values.table(rng, random_values.ALL, 40)
    columns, data = await record(sql)
    expected = await oracle.connection.fetch(sql)
    notice, complete = b"N\0\0\0\x08Mx\0\0", b"C\0\0\0\x05\0"
    stream = notice + data + notice + data + complete
    decoded = []
    for decoder_class in DECODERS:
        collector = Collector(decoder_class, columns)
        framer, offset = Framer(collector), 0
        while offset < len(stream):
            size = rng.choice([1, 1, 2, 3, 4, 5, 7, 100, rng.randrange(1, 9000)])
            framer.feed(stream[offset : offset + size])
            offset += size
            if rng.random() < 0.1:
                collector.cut()
        batch = collector.finish()
        assert collector.others == ["N", "N", "C"]
        assert_same_rows(zip(*columns_to_python(batch), strict=True), expected * 2, ordered=True)
        decoded.append(exact(batch))
    assert decoded[0] == decoded[1]


@pytest.mark.parametrize("decoder_class", DECODERS)
async def test_every_cut_of_a_short_stream(record, decoder_class):
    columns, data = await record("SELECT 'é' || g, g + 0.5, ARRAY[g] FROM generate_series(1, 3) g")
    whole = exact(decode(decoder_class, columns, data).finish())
    for cut in range(len(data)):
        collector = Collector(decoder_class, columns)
        framer = Framer(collector)
        framer.feed(data[:cut])
        assert collector.decoder.rows == cut * 3 // len(data)  # a part of a row is never a row
        framer.feed(data[cut:])
        assert exact(collector.finish()) == whole


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.one_in(3)
async def test_corrupt_bytes_give_the_same_outcome_and_never_a_crash(record, seed):
    rng = random.Random(seed)
    errors = 0
    for type_name in random_values.ALL:
        columns, data = await record(random_values.table(rng, [type_name], 3))
        for _ in range(25):
            damaged = bytearray(data)
            at = rng.randrange(len(data))
            patch = rng.choice([rng.randbytes(1), b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0\0", b""])
            damaged[at : at + (len(patch) or rng.randint(1, 9))] = patch
            outcomes = []
            for decoder_class in DECODERS:
                try:
                    outcomes.append(exact(decode(decoder_class, columns, bytes(damaged)).finish()))
                except (CorruptData, ValueOutOfRange):
                    outcomes.append("error")
            assert outcomes[0] == outcomes[1], (type_name, bytes(damaged))
            errors += outcomes[0] == "error"
            assert _compiled.skip_rows(bytes(damaged), 0) == plain.skip_rows(bytes(damaged), 0)
    assert errors > 300


@pytest.mark.parametrize("decoder_class", DECODERS)
async def test_a_row_that_is_truncated_within_its_message(record, decoder_class):
    columns, row = await record("SELECT 1, 'text', 1.5, ARRAY[1, 2], now()")
    for size in range(5, len(row)):
        with pytest.raises(CorruptData):
            decode(decoder_class, columns, b"D" + (size - 1).to_bytes(4) + row[5:size])


@pytest.mark.parametrize("decoder_class", DECODERS)
async def test_text_that_is_not_utf8(record, decoder_class):
    columns, row = await record("SELECT 'é'")
    with pytest.raises(CorruptData):
        decode(decoder_class, columns, row[:-1] + b"\xff").finish()


@pytest.mark.parametrize("decoder_class", DECODERS)
async def test_short_numerics_with_long_text_do_not_swell_a_batch(record, decoder_class):
    columns, data = await record("SELECT 1e100000 FROM generate_series(1, 50)")
    collector = decode(decoder_class, columns, data)
    assert collector.finish().num_rows == 50
    assert max(batch.nbytes for batch in collector.batches) < 1.2 * FULL_BYTES


@pytest.mark.parametrize("size", [1, 3, 7])
async def test_replies_are_understood_wherever_they_are_cut(executor, oracle, monkeypatch, size):
    feed = Framer.feed

    def in_pieces(self, data):
        for start in range(0, len(data), size):
            feed(self, data[start : start + size])

    sql = "SELECT id FROM customers WHERE id < 9"
    whole = [await executor.run(sql) for _ in range(3)][-1]
    monkeypatch.setattr(Framer, "feed", in_pieces)
    await oracle.check(result := await executor.run(sql), sql)
    assert result.stats.bytes_received == whole.stats.bytes_received


async def test_corrupt_data_fails_the_query_and_drops_the_connection(executor, monkeypatch):
    pid = ForeignScan("s0", "SELECT pg_backend_pid()")
    before = (await executor.run(pid)).rows()
    feed = Framer.feed
    with monkeypatch.context() as patch:
        damage = (b"D\0\0\0\x0e\0\1\0\0\0\4", b"D\0\0\0\x0e\0\1\0\0\0\3")
        patch.setattr(Framer, "feed", lambda self, data: feed(self, data.replace(*damage)))
        with pytest.raises(asyncexec.ShardUnavailable, match="corrupt"):
            await executor.run(pid)
    assert (await executor.run(pid)).rows() != before


def test_without_the_compiled_decoder_there_is_one_warning(dsns):
    program = """
import asyncio, sys
sys.modules["asyncexec.postgres.codec.decoder._compiled"] = None
import asyncexec
from asyncexec.nodes import ForeignScan
async def main():
    async with asyncexec.connect([sys.argv[1]]) as executor:
        for _ in range(2):
            print((await executor.run(ForeignScan("s0", "SELECT 1.50 AS a"))).rows())
asyncio.run(main())
"""
    command = [sys.executable, "-W", "always", "-c", program, dsns[0]]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "[Row(a=Decimal('1.50'))]\n" * 2
    assert done.stderr.count("without its compiled decoder") == 1
