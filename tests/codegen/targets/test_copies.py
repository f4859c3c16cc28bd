"""What both Python and the kernels must know is written in each language, and compared here."""

import subprocess

import numpy as np
import pytest

import qgen
from qgen.codegen.language.codings import base3_byte, gray_coded, gray_decoded, trit_in
from qgen.codegen.lowering.tile import QUAD, slot_columns
from qgen.codegen.targets.cuda.kernels import Kernel, Size
from qgen.codegen.targets.cuda.source import whole_source
from qgen.runtime.cuda.compilers import cuda_compiler


def printed(header, statements, folder):
    """The numbers that some C++ prints, with the emulator's headers."""
    source = whole_source(Kernel("unused", header, "(void)"), emulated=True)
    program = f"{source}\nusing namespace qgen;\nint main() {{ {statements} }}"
    subprocess.run(
        ["g++", "-std=c++17", "-w", "-x", "c++", "-", "-o", folder / "a"], input=program.encode(), check=True
    )
    return [int(word) for word in subprocess.check_output([folder / "a"]).split()]


@pytest.mark.parametrize("size", [16, 32])
def test_the_kernels_find_each_scale_in_the_slot_where_the_tile_has_it(size, tmp_path):
    statements = f"""using S = Slots<{size}>;
        for (int group = 0; group < 8; group++)
            for (int part = 0; part < S::PARTS; part++)
                printf("%d %d ", S::slot_of(group), S::owner_of(group, part));"""
    places = np.reshape(printed("slots.cuh", statements, tmp_path), (-1, 2))
    assert [slot_columns(size, slot)[owner] for slot, owner in places] == list(range(0, 256, size))
    assert set(places[:, 1]) == set(QUAD)


def test_base_3_in_the_repack(tmp_path):
    digits = np.stack(np.unravel_index(np.arange(243), [3] * 5), axis=1)
    words = ", ".join(map(str, digits @ 4 ** np.arange(5)))
    statements = f"""for (unsigned word : (unsigned[]){{{words}}}) printf("%d ", to_base3(word));
        for (int byte = 0; byte < 256; byte++)
            for (int power = 1; power < 243; power *= 3) printf("%d ", trit_in(byte, power));"""
    numbers, powers = printed("repack.cuh", statements, tmp_path), 3 ** np.arange(5)
    assert numbers[:243] == base3_byte(np.arange(243)).tolist()
    assert numbers[243:] == trit_in(np.arange(256)[:, None], powers).ravel().tolist()
    assert (trit_in(base3_byte(np.arange(243))[:, None], powers) == digits).all()


def test_gray_words_decode_to_every_even_word_and_back():
    words = np.arange(0, 1 << 16, 2)
    assert sorted(gray_decoded(words)) == [n for n in range(1 << 16) if n.bit_count() % 2 == 0]
    assert (gray_coded(gray_decoded(words + 1)) == words).all()


def test_a_size_that_the_planner_has_wrong_stops_the_compiler():
    kernel = Kernel("wrong", "int8.cuh", "(void)", sizes=(Size("sizeof(PreparedPanel)", 2800),))
    with pytest.raises(qgen.Error, match="static assertion failed"):
        cuda_compiler("nvrtc").build(kernel, "sm_80")
