from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from triolet.runtime._encoding._batches import MAX_PADDING, SMALL_TOKENS, Batcher, Job

TEXTS = SimpleNamespace(batch_tokens=512)
TILES = SimpleNamespace(batch_tokens=0)


def job(*lengths, encoder=TEXTS):
    return Job(encoder, [range(length) for length in lengths])


def lengths(rows):
    return [len(row.item) for row in rows]


@given(
    st.lists(st.tuples(st.lists(st.integers(1, 700), max_size=30), st.booleans()), max_size=8),
    st.randoms(),
)
def test_each_item_is_in_one_batch_that_keeps_to_the_limits(wanted, random):
    jobs = [job(*sizes, encoder=TEXTS if is_text else TILES) for sizes, is_text in wanted]
    batcher, seen = Batcher(list(jobs)), []
    while (small := random.random() < 0.5 and batcher.next_small_batch()) or (
        rows := batcher.next_batch()
    ):
        rows = small or rows
        [encoder] = {id(row.job.encoder): row.job.encoder for row in rows}.values()
        padded = len(rows) * max(lengths(rows))
        assert len(rows) == 1 or padded <= encoder.batch_tokens
        assert not small or padded <= SMALL_TOKENS
        assert padded - sum(lengths(rows)) <= MAX_PADDING
        seen += [(jobs.index(row.job), row.number) for row in rows]
    assert sorted(seen) == [(i, n) for i, each in enumerate(jobs) for n in range(len(each.items))]


def test_texts_of_like_length_share_a_batch_whoever_sent_them():
    batcher = Batcher([job(200, 10), job(12), job(190), job(9)])
    assert lengths(batcher.next_batch()) == [200, 190]


def test_a_small_job_gets_the_second_pass_to_itself_and_a_large_one_every_other():
    large = job(*[20] * 1000)
    batcher = Batcher([large, job(20)])
    assert len(batcher.next_batch()) == 25
    assert lengths(batcher.next_batch()) == [20]
    leads = []
    for _ in range(6):
        batcher.jobs.append(job(300))
        leads.append(batcher.next_batch()[0].job is large)
    assert leads == [True, False] * 3
