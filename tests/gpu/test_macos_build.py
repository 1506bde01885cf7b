"""Every C++ source compiles for Apple silicon, and needs only what MLX's macOS library exports."""

import functools
import importlib.metadata
import re
import shutil
import struct
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.support.marks import METAL_TOOLING
from tools.msl.build import BUILD, ROOT, cached, package_directory, parallel_map, run_tool, zig

pytestmark = METAL_TOOLING

# metal-cpp wants one type from each of these headers, which only Apple's SDK has.
SDK_HEADERS = {
    "CoreFoundation/CoreFoundation.h": "typedef double CFTimeInterval;",
    "IOSurface/IOSurfaceRef.h": "typedef struct __IOSurface* IOSurfaceRef;",
}
# A mangled name, vtable or type record that belongs to one of these namespaces.
CHECKED_SYMBOL = re.compile(r"__Z(?:T[VISHW]|GV)?Z?N[KRO]*(?:2mi|3mlx|3MTL|4MTL4|5MTLFX|2NS|2CA)")


def download_wheel(version, destination):
    with tempfile.TemporaryDirectory() as directory:
        options = ["--no-deps", "--only-binary=:all:", "--platform=macosx_14_0_arm64"]
        pip = [sys.executable, "-m", "pip"]
        run_tool(*pip, "download", *options, f"--dest={directory}", f"mlx-metal=={version}")
        shutil.move(next(Path(directory).glob("*.whl")), destination)


def copy_python_headers(destination):
    shutil.copytree(sysconfig.get_path("include"), destination)
    # Debian's pyconfig.h only picks the real one by platform, and does not know macOS.
    multiarch = Path("/usr/include", sysconfig.get_config_var("MULTIARCH") or "")
    if "#if defined(__linux__)" in (destination / "pyconfig.h").read_text()[:100]:
        real = multiarch / f"python{sysconfig.get_python_version()}" / "pyconfig.h"
        shutil.copy(real, destination)


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    """A directory with MLX for macOS in mlx/, and the other headers in include/."""
    version = importlib.metadata.version("mlx")
    path = BUILD / "macos" / f"mlx-metal-{version}.zip"
    directory = tmp_path_factory.mktemp("macos")
    with zipfile.ZipFile(cached(path, functools.partial(download_wheel, version))) as wheel:
        wanted = [name for name in wheel.namelist() if not name.endswith(".metallib")]
        wheel.extractall(directory, wanted)
    copy_python_headers(directory / "include")
    for name, text in SDK_HEADERS.items():
        (directory / "include" / name).parent.mkdir()
        (directory / "include" / name).write_text(text + "\n")
    return directory


def external_symbols(path):
    """The (defined, undefined) external names in a 64-bit Mach-O file."""
    lc_symtab, external, private, type_mask = 0x2, 0x01, 0x10, 0x0E
    data = path.read_bytes()
    assert data[:8] == bytes.fromhex("cffaedfe0c000001"), "not a Mach-O file for arm64"
    command = 32
    while (header := struct.unpack_from("<2I", data, command))[0] != lc_symtab:
        command += header[1]
    table, count, strings = struct.unpack_from("<3I", data, command + 8)
    defined, undefined = set(), set()
    for name, flags in struct.iter_unpack("<IB11x", data[table : table + 16 * count]):
        if flags & external and not flags & private:
            text = data[strings + name : data.index(0, strings + name)].decode()
            (defined if flags & type_mask else undefined).add(text)
    return defined, undefined


def cross_compile(source, sdk):
    nanobind = package_directory("nanobind")
    libraries = [sdk / "mlx/include", sdk / "mlx/include/metal_cpp", sdk / "include"]
    libraries += [nanobind / "include", nanobind / "ext/robin_map/include"]
    output = Path(tempfile.mkdtemp(dir=sdk)) / "source.o"
    zig(
        *("c++", "-target", "aarch64-macos.14.0", "-std=c++20", "-O0", "-g0", "-fno-sanitize=all"),
        *("-DNDEBUG", "-D_METAL_", "-DMI_LEVEL=baseline", '-DMI_MLX_VERSION="x"'),
        f"-I{ROOT / 'csrc'}",
        *(f"-isystem{directory}" for directory in libraries),
        *("-c", source, "-o", output),
    )
    return output


def symbols_needed(sources, sdk):
    """What `sources` use from MLX, metal-cpp and one another, but do not define."""
    objects = parallel_map(lambda source: cross_compile(source, sdk), sources)
    defined, undefined = zip(*map(external_symbols, objects), strict=True)
    return set(filter(CHECKED_SYMBOL.match, set().union(*undefined) - set().union(*defined)))


@pytest.fixture(scope="module")
def exported(sdk):
    return external_symbols(sdk / "mlx/lib/libmlx.dylib")[0]


def test_sources_compile_and_need_only_exported_symbols(sdk, exported):
    needed = symbols_needed(sorted(ROOT.glob("csrc/**/*.cpp")), sdk)
    assert any("CommandEncoder" in name and "5metal" in name for name in needed)
    assert needed - exported == set()


def test_a_symbol_that_mlx_hides_is_noticed(sdk, exported, tmp_path):
    source = tmp_path / "control.cpp"
    source.write_text("""
        #include "mlx/backend/gpu/copy.h"
        #include "mlx/backend/metal/device.h"
        using namespace mlx::core;
        array control(const array& a, Stream s, MTL::ComputePipelineState* kernel) {
          metal::get_command_encoder(s).set_input_array(a, kernel->threadExecutionWidth());
          return contiguous_copy_gpu(a, s);
        }""")
    needed = symbols_needed([source], sdk)
    assert any("threadExecutionWidth" in name for name in needed & exported)
    assert ["contiguous_copy_gpu" in name for name in needed - exported] == [True]
