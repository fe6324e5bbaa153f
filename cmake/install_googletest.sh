#!/bin/sh
# Makes sure that GoogleTest and GoogleMock are installed, or says how to get them.
set -eu
if echo '#include <gmock/gmock.h>' | "${CXX:-c++}" -std=c++20 -E -x c++ - > /dev/null 2>&1; then
  exit 0
fi
if ! command -v apt-get > /dev/null; then
  echo "The C++ tests need GoogleTest and GoogleMock. Install your system's packages for them," \
    "such as gtest-devel and gmock-devel, and run make again." >&2
  exit 1
fi
as_root=""
[ "$(id -u)" = 0 ] || as_root=sudo
echo "Installing libgtest-dev and libgmock-dev for the C++ tests."
$as_root apt-get update
$as_root apt-get install -y libgtest-dev libgmock-dev
