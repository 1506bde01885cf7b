from mlx import extension
from setuptools import setup

setup(
    ext_modules=[extension.CMakeExtension("mlx_indexing._ext")],
    cmdclass={"build_ext": extension.CMakeBuild},
)
