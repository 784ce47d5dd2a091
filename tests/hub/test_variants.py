"""Names, fit and rank: pure functions, on described machines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hub_kernels import KernelError
from hub_kernels.formats.archs import Arch, parse_arch, parse_archs
from hub_kernels.formats.filenames import distribution, parse_wheel_name, wheel_version
from hub_kernels.formats.metadata import from_record, to_record
from hub_kernels.formats.variants import Build, Variant, misfit, parse_variant, rank
from hub_kernels.formats.versions import matcher
from hub_kernels.machine import described_machine, jit_archs, target_text

from .conftest import seeded
from .fixtures import CUDA_VARIANT, H100


def build(variant=CUDA_VARIANT, archs="", version=(1, 0, 0), **fields):
    return Build("tiny", version, parse_variant(variant), parse_archs(archs), **fields)


capabilities = st.tuples(st.integers(7, 12), st.integers(0, 9))
archs = st.builds(Arch, capabilities, st.sampled_from(["", "a", "f"]), st.booleans())


@st.composite
def builds(draw):
    cuda, stable = draw(st.none() | st.tuples(st.integers(12, 13), st.integers(0, 9))), draw(st.booleans())
    variant = Variant(
        kind="stable" if stable else "torch",
        backend="cuda" if cuda else "cpu",
        torch=(2, draw(st.integers(9, 15))),
        cuda=cuda,
        cpu=draw(st.sampled_from(["x86_64", "aarch64"])),
        system="linux",
        cxx11=None if stable else draw(st.booleans()),
    )
    name = draw(st.sampled_from(["moe", "fast-norm", "cpu", "a-cu130-sm90", "x-source"]))
    held = tuple(sorted(draw(st.sets(archs, min_size=1, max_size=3)))) if cuda else ()
    return Build(name, draw(st.tuples(*[st.integers(0, 20)] * 3)), variant, held, id="_id")


@pytest.mark.parametrize(
    ("arch", "gpus"),
    [
        ("9.0a", [(9, 0)]),
        ("8.0", [(8, 0), (8, 9)]),
        ("8.6", [(8, 9)]),
        ("8.0+PTX", [(8, 0), (8, 9), (9, 0), (10, 0), (10, 3)]),
        ("10.0f", [(10, 0), (10, 3)]),
        ("9.0a+PTX", [(9, 0)]),
    ],
)
def test_which_gpus_an_arch_runs_on(arch, gpus):
    every = [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (10, 3)]
    assert [gpu for gpu in every if parse_arch(arch).runs_on(gpu)] == gpus


def test_arch_lists_as_people_write_them():
    assert parse_archs(" 9.0a;8.0+ptx, sm_90a sm80ptx") == (Arch((8, 0), "", True), Arch((9, 0), "a"))
    assert parse_archs("Hopper") == (Arch((9, 0), "", True),)
    with pytest.raises(KernelError, match=r"such as 9\.0a.*got 'h100'"):
        parse_archs("h100")


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("torch213-cxx11-cu130-x86_64-linux", Variant("torch", "cuda", (2, 13), (13, 0), "x86_64", "linux", True)),
        ("torch-stable-abi29-cpu-aarch64-darwin", Variant("stable", "cpu", (2, 9), None, "aarch64", "darwin")),
        (
            "torch-2.13-cuda-13.0-cpython-3.10-abi3-x86_64-linux",
            Variant("torch", "cuda", (2, 13), (13, 0), "x86_64", "linux", None, (3, 10)),
        ),
        ("torch213-cxx11-rocm72-x86_64-linux", Variant("torch", "rocm", (2, 13), None, "x86_64", "linux", True)),
        ("torch-universal", Variant("noarch", "universal")),
        ("tvm-ffi01-cu130-x86_64-linux", None),
        ("torch213-cxx11-cu130-sm90-x86_64-linux", None),
    ],
)
def test_variant_names(name, variant):
    assert parse_variant(name) == variant


@pytest.mark.parametrize(
    ("candidate", "machine", "reason"),
    [
        (build(archs="8.0 9.0a"), H100._replace(gpu=(10, 0)), "holds code for 8.0 9.0a, and the GPU is 10.0"),
        (build(glibc=(2, 32)), H100._replace(glibc=(2, 31)), "needs glibc 2.32, and the machine has 2.31"),
        (build(glibc=(2, 17)), H100._replace(glibc=None), "needs glibc 2.17, and the machine has none"),
        (build(), H100._replace(torch=(2, 9)), "needs torch 2.10 or later, and the machine has 2.9"),
        (build(), H100._replace(cuda=(12, 8)), "built for CUDA 13.0, and torch has 12.8"),
        (build("torch-stable-abi210-cu132-x86_64-linux"), H100, "built for CUDA 13.2, and torch has 13.0"),
        (build("torch212-cxx11-cu130-x86_64-linux"), H100, "built for torch 2.12, and the machine has 2.13"),
        (build("torch213-cxx98-cu130-x86_64-linux"), H100, "built for the cxx98 C++ ABI, and torch uses the other"),
        (build(), H100._replace(cpu="aarch64"), "built for x86_64 linux, not aarch64 linux"),
        (build("torch-cpu"), H100, "built for cpu, not cuda"),
        (build("torch-universal"), H100, None),
        (build(archs="8.0+PTX", glibc=(2, 35)), H100._replace(cuda=(13, 2)), None),
    ],
)
def test_misfit(candidate, machine, reason):
    assert misfit(candidate, machine) == reason


def test_rank():
    best_first = [
        build(archs="8.0+PTX", version=(1, 10, 0)),
        build(archs="9.0a", version=(1, 9, 0)),
        build(archs="8.0+PTX 9.0a", version=(1, 9, 0)),
        build("torch-stable-abi29-cu130-x86_64-linux", "9.0a", (1, 9, 0)),
        build("torch213-cxx11-cu130-x86_64-linux", "9.0a", (1, 9, 0)),
        build(archs="9.0", version=(1, 9, 0)),
        build(archs="8.0+PTX", version=(1, 9, 0)),
        build("torch-universal", version=(1, 11, 0)),
    ]
    assert sorted(best_first, key=lambda one: rank(one, H100)) == best_first[::-1]


@seeded
@given(builds(), capabilities)
def test_a_wheels_name_never_refuses_a_build_that_fits(whole, gpu):
    named = parse_wheel_name(f"{distribution(whole)}-{wheel_version(whole)}-py3-none-linux_{whole.variant.cpu}.whl")
    assert (named.name, named.version, named.archs) == (whole.name, whole.version, whole.archs)
    for machine in (H100._replace(gpu=gpu), H100._replace(backend="cpu", cuda=None, gpu=None)):
        assert misfit(named, machine) is None or misfit(whole, machine) is not None


@seeded
@given(builds())
def test_records_and_variant_names_round_trip(whole):
    assert from_record(to_record(whole), "record") == whole


@seeded
@given(st.text(alphabet="0123456789.,+-_=<>av PTXsm²٣", max_size=14))
def test_parsers_raise_only_kernel_errors(text):
    for parse in (parse_archs, parse_variant, parse_wheel_name, described_machine, lambda t: matcher(t)((1, 2, 0))):
        try:
            parse(text)
        except KernelError as error:
            assert "expected" in str(error)


@pytest.mark.parametrize(
    ("wanted", "taken"), [(None, "abcd"), (1, "abc"), ("1.2", "b"), ("v2", "d"), (">=1.2,<2", "bc"), ("==1.10.0", "c")]
)
def test_version_arguments(wanted, taken):
    versions = {"a": (1, 0, 0), "b": (1, 2, 5), "c": (1, 10, 0), "d": (2, 0, 0)}
    assert "".join(key for key, version in versions.items() if matcher(wanted)(version)) == taken


@pytest.mark.parametrize("wanted", [True, 1.5, "latest", "1..2"])
def test_bad_version_arguments(wanted):
    with pytest.raises(KernelError, match="expected a version"):
        matcher(wanted)


@pytest.mark.parametrize(
    ("listed", "archs"), [("", "9.0"), ("7.5 8.0 9.0 12.0+PTX", "9.0"), ("8.0+PTX", "8.0+PTX"), ("7.5", "9.0")]
)
def test_a_first_use_build_is_for_the_present_gpu(listed, archs, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert jit_archs(H100) == parse_archs(archs)


def test_a_machine_is_described_as_doctor_prints_it():
    described = described_machine(target_text(H100))
    assert described._replace(python=H100.python) == H100
    with pytest.raises(KernelError, match="both cuda="):
        described_machine("gpu=9.0")
