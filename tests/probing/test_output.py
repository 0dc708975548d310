"""A child's stderr, however the pipe cuts it up."""

import io

from hypothesis import given
from hypothesis import strategies as st

from xcompat.process.output import Output

TOKEN = "@xc0123456789abcdef"


class Pipe(io.BytesIO):
    def __init__(self, data, step):
        super().__init__(data)
        self._step = step

    def read(self, size):
        return super().read(self._step)


@given(st.text("@xc01BE \n", max_size=40), st.text("@xc01BE ", max_size=40), st.integers(1, 50))
def test_only_the_current_tasks_words_are_kept(earlier, current, step):
    output = Output(TOKEN)
    output.drain(Pipe(f"{earlier}{TOKEN}B{current}{TOKEN}E".encode(), step))
    assert output.text() == current.strip()


@given(st.integers(1, 50))
def test_a_word_of_compiling_is_heard(step):
    output = Output(TOKEN)
    output.drain(Pipe(b"[ZLUDA] Compilation is in progress. Please wait...\n", step))
    assert output.mentions_compiling


@given(st.sampled_from("é日😀"), st.integers(0, 3), st.integers(0, 3))
def test_a_cut_inside_a_character_spoils_only_that_character(letter, before, after):
    output = Output(TOKEN)
    output.drain(Pipe(("a" * before + letter * 3000 + "a" * after).encode(), 1000))
    head, tail = output.text().split("\n[...]\n")
    assert set(head.rstrip("\ufffd") + tail.lstrip("\ufffd")) - {"a"} == {letter}
