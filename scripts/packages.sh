# Sourced by the other scripts. `need PACKAGE...` installs the Debian packages that are missing, and says so.

have() {
  case $1 in
    gcc) command -v cc && has_header stdio.h ;;
    libcjson-dev) has_header cjson/cJSON.h ;;
    zlib1g-dev) has_header zlib.h ;;
    libcmocka-dev) has_header cmocka.h ;;
    libc6-dev) has_header stdio.h ;;
    dpkg-dev) command -v dpkg-shlibdeps ;;
    openmpi-bin) command -v mpirun ;;
    slurm-wlm) command -v slurmctld ;;
    libpmix-dev) compgen -G "/usr/lib/*/libpmix.so" ;;
    gcc-aarch64-linux-gnu) command -v aarch64-linux-gnu-gcc ;;
    libc6-dev-arm64-cross) test -e /usr/aarch64-linux-gnu/include/stdio.h ;;
    qemu-user) command -v qemu-aarch64 ;;
    libclang-rt-dev) compgen -G "$(clang -print-runtime-dir)/libclang_rt.fuzzer*" ;;
    python3-venv) python3 -c 'import ensurepip, venv' ;;
    *) command -v "$1" ;;
  esac >/dev/null 2>&1
}

has_header() { echo "#include <$1>" | cc -E -x c -; }

need() {
  local package missing=() as_root=()
  for package in "$@"; do have "$package" || missing+=("$package"); done
  [ ${#missing[@]} -gt 0 ] || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Install what Debian calls ${missing[*]}, and run this again." >&2
    exit 3
  fi
  if [ "$(id -u)" != 0 ]; then
    if ! command -v sudo >/dev/null; then
      echo "As root, run: apt-get install ${missing[*]}" >&2
      exit 3
    fi
    as_root=(sudo)
  fi
  echo "Installing missing packages: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq || echo "Some package lists could not be updated; trying anyway." >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

build_packages=(gcc libc6-dev make cmake libcjson-dev zlib1g-dev)
