import pytest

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
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == SHAPES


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
