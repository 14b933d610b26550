# Installs conda-forge's Python for Windows into ./system, and makes a Wine prefix. Sourced by test_emulated.sh.
require_command wine "apt-get install wine wine64"

CONDA_OVERRIDE_WIN=10 install_python win-64
rm -rf system/lib  # laid out for Linux, and to Windows the same directory as Lib
rm system/DLLs/_wmi.pyd  # Wine 8 aborts in its queries, and `platform` works without it

install_wheels system/Lib/site-packages 2.16.0 --platform win_amd64

# Without the overrides, a new prefix offers to download .NET and a browser engine.
WINEPREFIX=$PWD/wine WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=" wine winecfg -v win10
