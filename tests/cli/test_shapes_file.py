from pathlib import Path

import numpy as np
import pytest

from torch_cutlass.cli.parsing.lines import LONGEST_LINE, MOST_LINES, MOST_TITLE_LINES
from torch_cutlass.cli.shapes import Shape, read_shapes

SHAPES = [Shape(8, 4096, 1024), Shape(256, 64, 32, "f16", "rr")]


def read(tmp_path, content):
    path = tmp_path / "shapes.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_shapes(path)


@pytest.mark.parametrize(
    "content",
    [
        "8 4096 1024\n256 64 32 f16 rr",
        "8 4096 1024\n256 64 32 f16 rr\n8 4096 1024 bf16\n",
        "# a model\n\n  8   4096 1024  # decode, one user\n256\t64 32 FP16 RR\n\n",
        "M,N,K,dtype,layout\r\n8,4096,1024,,\r\n256, 64, 32, torch.float16, rr\r\n,,,,\r\n",
        "\ufeffm;n;k;dtype;layout\r8;4096;1024;;rc\r256;64;32;f16;rr\r",
        "8\t4096\t1024\t\trc\n256\t64\t32\tf16\trr\n".encode("utf-16"),
        '"layout","K","N","M","dtype"\n"rc","1024","4096","8",""\n"rr",32,64,256,"f16"\n',
        "# größe\n8 4096 1024\n256 64 32 f16 rr".encode("cp1252"),
        "8 4096 1024\r\n256 64 32 f16 rr".encode("utf-16-be"),
        "8 4096 1024\r\n256 64 32 f16 rr".encode("utf-32"),
        "\ufeff8\xa04096\xa01024\n\ufeff256 64 32 f16 rr\u200b\n",
        "| M | N | K | dtype | layout |\n|--:|--|--|--|--|\n|8|4096|1024|||\n|256|64|32|f16|rr|",
        ",M,N,K,dtype,layout\n0,8.0,4096.0,1024.0,,\n1,256.0,64.0,32.0,float16,rr\n",
        "8.000e+00 4.096e+03 1.024E+03\n2.560e+02 6.4e1 32 f16 rr",
        'Name,M,N,K,dtype,layout\n"up, gate",8,4096,1024\ndown proj,256,64,32,f16,rr',
        '"# decode, one user",,\n8,4096,1024\n256,64,32,f16,rr',
    ],
)
def test_files_as_people_save_them(tmp_path, capsys, content):
    assert read(tmp_path, content) == SHAPES
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "content",
    [
        "Llama 3 8B shapes\n=====\n\n8 4096 1024\n256 64 32 f16 rr",
        "2024 export\n8 4096 1024\n256 64 32 f16 rr",
        "Shapes (M, N, K)\n8,4096,1024\n256,64,32,f16,rr",
        "Größen;;;;\r\n8;4096;1024;;\r\n256;64;32;f16;rr".encode("cp1252"),
        "Llama, decode, K first\nK,N,M,dtype,layout\n1024,4096,8\n32,64,256,f16,rr",
    ],
)
def test_a_title_is_passed_over_with_a_note(tmp_path, capsys, content):
    assert read(tmp_path, content) == SHAPES
    [note] = capsys.readouterr().err.splitlines()
    assert "shapes.txt, line 1: taking " in note


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ("l6,8,8", "M must be a positive integer, not 'l6'"),
        ("#REF!,#REF!,#REF!", "M must be a positive integer"),
        ("4k 4k 4k", "M must be a positive integer"),
        ("8x8x8 bf16", "expected `M N K"),
        ("tokens,in,out", "a header names the columns M, N and K"),
        ("Sizes as KxMxN", "a header names the columns M, N and K"),
        ("M_size K_size N_size", "a header names the columns M, N and K"),
    ],
)
def test_a_mistyped_row_or_an_unknown_header_is_no_title(tmp_path, first, cause):
    with pytest.raises(ValueError, match=r"shapes\.txt, line 1: ") as refusal:
        read(tmp_path, f"{first}\n8,16,32\n")
    assert cause in str(refusal.value)


@pytest.mark.parametrize("delimiter", " ,\t;")
@pytest.mark.parametrize("form", ["%d", "%.18e"])
def test_the_header_that_numpy_writes_orders_the_columns(tmp_path, delimiter, form):
    with (path := tmp_path / "shapes.txt").open("w") as file:
        for columns in ("KMN", "MNK", "NKM"):
            np.savetxt(file, [[64, 128, 256]], form, delimiter, header=delimiter.join(columns))
    assert read_shapes(path) == [Shape(128, 256, 64), Shape(64, 128, 256), Shape(256, 64, 128)]


@pytest.mark.parametrize(
    "content",
    [
        "#K M N [dtype] [layout]\n1024 8 4096\n32 256 64 f16 rr",
        "## K M N dtype layout\n# decode\n\n1024 8 4096\n32 256 64 f16 rr",
        '"# layout","K","M","N","dtype"\n,1024,8,4096\nrr,32,256,64,f16',
        "# name,M,N,K,dtype,layout\nup proj,8,4096,1024\ndown,256,64,32,f16,rr",
        "# M N K\n8 4096 1024\n256 64 32 f16 rr",
        "# M N K [dtype] [layout]\n8 4096 1024\n256 64 32 f16 rr",
        "# model M N K\n8 4096 1024\n256 64 32 f16 rr",
        "# sizes: M x N x K\n8 4096 1024  # M N K\n256 64 32 f16 rr",
        "# vary K with M and N fixed\n8 4096 1024\n# a (K, N) weight\n256 64 32 f16 rr",
        "# (M, K) times (K, N)\n8 4096 1024\n256 64 32 f16 rr\n# K M N",
        "# K M N\nM N K dtype layout\n8 4096 1024\n256 64 32 f16 rr",
    ],
)
def test_a_comment_is_a_header_or_prose(tmp_path, content):
    assert read(tmp_path, content) == SHAPES


@pytest.mark.parametrize(
    "start",
    [
        "# columns: K, M, N\n",
        "# shapes as (K, M, N)\n",
        "# K x M x N\n",
        "# sizes in KxMxN order\n",
        "# order: KMN\n",
        "# size_k size_m size_n\n",
        "# K (hidden size) M (tokens) N (outputs)\n",
        "# K=in M=tokens N=out\n",
        "# K is hidden, M is tokens, N is out\n",
        "# K M N\n# N M K\n",
        "8 16 32  # K M N\n",
    ],
)
def test_a_comment_that_seems_to_reorder_the_columns_is_refused(tmp_path, start):
    with pytest.raises(ValueError, match=r"line 1: the comment .* put a header below it"):
        read(tmp_path, f"{start}8 16 32\n")


def test_a_comment_does_not_overrule_a_header(tmp_path):
    with pytest.raises(ValueError, match=r"line 2: the comment 'k m n' .* than N M K"):
        read(tmp_path, "N M K\n# K M N\n8 16 32\n")


def test_a_row_of_totals_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 4: a row of totals"):
        read(tmp_path, "name,M,N,K\nup,8,8,8\ndown,8,8,8\nTotal,16,16,16")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("8 4096", "expected `M N K [dtype] [layout]`"),
        ("8 8 8 bf16 rc 3", "expected `M N K [dtype] [layout]`"),
        ("8x8x8", "expected `M N K [dtype] [layout]`"),
        ("0 8 8", "M must be a positive integer, not '0'"),
        ("8 -8 8", "N must be a positive integer, not '-8'"),
        ("8 8 4.096", "K must be a positive integer, not '4.096'"),
        ("8,,8,8", "N must be a positive integer, not ''"),
        ("1,024 8 8", "M must be a positive integer, not '1,024'"),
        ("8;1,536;8", "N must be a positive integer, not '1,536'"),
        ("1,536 2,560 8,192", "M must be a positive integer, not '1,536'"),
        ("4,096,512", "N must be a positive integer, not '096'"),
        ("#REF!,8,8", "M must be a positive integer, not '#ref!'"),
        ("8;4 096;8", "N must be a positive integer, not '4 096'"),
        ("2 8 8 8", "dtype must be one of"),
        ("8 8 8 bf1", "not 'bf1'"),
        ("8 8 8 bf16 nt", "layout must be one of"),
        ("batch M N K", "a header names each of"),
        ("M N K N", "the column 'n' is repeated"),
        ("Second model", "a comment starts with #"),
        ('"4,096",8,8', "M must be a positive integer, not '4,096'"),
        ("8 8 4.000", "K must be a positive integer"),
        ("8 2.87E+04 8", "N must be a positive integer"),
        ("8 8.5e+00 8", "N must be a positive integer"),
        ("8 8 2²", "K must be a positive integer"),
        ("1048576 8 1048577", "over the limit of 2^40 elements"),
        pytest.param(f"8 8 {'9' * 9000}", "over the limit of 2^40 elements", id="digits"),
        pytest.param("8 " * LONGEST_LINE + "8", "over the limit of 100,000 characters", id="long"),
    ],
)
def test_anything_else_is_refused_with_its_line_and_cause(tmp_path, line, cause):
    with pytest.raises(ValueError, match=r"shapes\.txt, line 3: ") as refusal:
        read(tmp_path, f"# title\n8 8 8\n{line}\n")
    assert cause in str(refusal.value)


@pytest.mark.parametrize("content", ["", "M N K\n# nothing yet\n"])
def test_a_file_without_shapes_is_refused(tmp_path, content):
    with pytest.raises(ValueError, match="has no shapes"):
        read(tmp_path, content)


def test_the_largest_matrix_is_taken(tmp_path):
    assert read(tmp_path, f"{1 << 40} 1 1") == [Shape(1 << 40, 1, 1)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("8 8 8\n" * (MOST_LINES + 1), "100,000 lines"), (b"PK\3\4\24\0\6\0", "as CSV")],
    ids=["lines", "workbook"],
)
def test_a_file_that_is_no_list_is_refused_whole(tmp_path, content, cause):
    with pytest.raises(ValueError, match=rf"shapes\.txt: .*{cause}"):
        read(tmp_path, content)


def test_a_long_text_is_no_title(tmp_path):
    with pytest.raises(ValueError, match="line 1: its title is over the limit of 100 lines"):
        read(tmp_path, "some words\n" * (MOST_TITLE_LINES + 1) + "8 8 8")


def test_an_endless_stream_is_refused():
    with pytest.raises(ValueError, match="/dev/zero: it is over the limit of 32 MiB"):
        read_shapes(Path("/dev/zero"))
