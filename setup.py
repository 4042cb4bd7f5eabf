"""Builds amqpg. A module with a .pxd beside it is compiled, if this machine can compile."""

import os
import re
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError


def read_version():
    source = Path("amqpg/version.py").read_text(encoding="utf-8")
    return re.search(r'^__version__ = "(.+)"$', source, re.MULTILINE)[1]


def hot_modules():
    if os.environ.get("AMQPG_PURE") == "1":
        return []
    sources = (pxd.with_suffix(".py") for pxd in sorted(Path("amqpg").rglob("*.pxd")))
    return [
        Extension(".".join(source.with_suffix("").parts), [source.as_posix()]) for source in sources
    ]


class CompileAllOrNothing(build_ext):
    """Compiled modules call each other in C, so one of them cannot run without the rest."""

    def run(self):
        # In an editable install, compiled modules would hide every later edit.
        if self.editable_mode:
            self.extensions = []
            return
        self.parallel = os.cpu_count()
        self.translate()
        try:
            super().run()
        except (BaseError, CCompilerError) as error:
            self.warn(f"amqpg is installed as pure Python, since compiling failed: {error}")
            for output in self.get_outputs():
                Path(output).unlink(missing_ok=True)
            self.extensions = []

    def translate(self):
        from Cython.Build import cythonize

        # Annotations are for mypy. The C types come from the .pxd files alone.
        # Pickling and introspection would add a third to each module, and all of it is resident.
        directives = {
            "language_level": 3,
            "annotation_typing": False,
            "auto_pickle": False,
            "binding": False,
        }
        translated = cythonize(
            self.extensions, build_dir=self.build_temp, compiler_directives=directives
        )
        sources = {extension.name: extension.sources for extension in translated}
        # GCC 14 refuses mismatched pointers anyway. So an older one must not let them pass.
        flags = ["-O2", "-g0", "-Werror=incompatible-pointer-types"]
        for extension in self.extensions:
            extension.sources = sources[extension.name]
            if os.name == "posix":
                extension.extra_compile_args = flags


OUTBOX = ["SQLAlchemy>=2.0.43", "msgspec>=0.19.0", "typing_extensions>=4.15.0"]

setup(
    name="amqpg",
    version=read_version(),
    description="An AMQP 0-9-1 client, embeddable broker and transactional outbox for gevent",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author="The amqpg authors",
    license_expression="MIT",
    python_requires=">=3.10",
    classifiers=[
        "Intended Audience :: Developers",
        "Programming Language :: Python :: 3.10",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Programming Language :: Python :: 3.13",
        "Programming Language :: Python :: 3.14",
        "Topic :: System :: Networking",
        "Typing :: Typed",
    ],
    packages=find_packages(include=["amqpg*"]),
    include_package_data=True,
    install_requires=[
        "click>=8.4.0",
        "gevent>=24.10.3",  # before, its own fork hook yields
        "opentelemetry-api>=1.43.0",  # the SDK pins its own version
        "opentelemetry-sdk>=1.43.0",  # for add_metric_reader
        "prometheus_client>=0.20",
        "psutil>=6.0.0",
        "python-rapidjson>=1.26",
        "regex>=2023.12.25",
        "tomli>=2.0.1; python_version < '3.11'",
        "tqdm>=4.66",
        "Werkzeug>=3.1.3",
        "zlib-ng>=1.0.0",
    ],
    extras_require={
        "outbox": OUTBOX,
        "django": [*OUTBOX, "Django>=5.2"],
        "postgresql": [*OUTBOX, "psycopg[binary]>=3.2.1"],
        "mysql": [*OUTBOX, "PyMySQL[rsa]>=1.2"],
    },
    entry_points={
        "console_scripts": ["amqpg = amqpg.cli:main", "amqpg-outbox = amqpg_outbox.cli:main"],
        "pytest11": ["amqpg = amqpg.pytest_plugin"],
    },
    ext_modules=hot_modules(),
    cmdclass={"build_ext": CompileAllOrNothing},
)
