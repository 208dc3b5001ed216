#!/usr/bin/env bash
# Builds the Dockerfile with no Docker engine and no registry, and tests the result as a cluster
# would run it. Its bases are a Debian made by debootstrap, and the same with this machine's CUDA
# toolkit. Needs root, buildah, debootstrap and nvcc. Arguments go to `buildah bud`, such as
# --target devel or --build-arg TORCH_VERSION=2.13.0. IMAGE names the result, and SUITE and MIRROR
# the Debian.
set -euo pipefail
cd "$(dirname "$0")/.."

for tool in buildah debootstrap unshare; do
  command -v $tool >/dev/null || { echo "$tool is missing. Run: apt install buildah debootstrap" >&2; exit 2; }
done
[[ $EUID == 0 ]] || { echo "debootstrap needs root. Run this with sudo -E." >&2; exit 2; }
toolkit=$(realpath "${CUDA_HOME:-/usr/local/cuda}")
[[ -x $toolkit/bin/nvcc ]] || { echo "Found no $toolkit/bin/nvcc. Set CUDA_HOME." >&2; exit 2; }
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=${STORAGE_DRIVER:-vfs}
suite=${SUITE:-bookworm} image=${IMAGE:-localhost/gridkit}
base=localhost/gridkit-base:$suite cuda=localhost/gridkit-base:$suite-$(basename "$toolkit")

container=
trap '[[ -z $container ]] || buildah rm "$container" >/dev/null' EXIT

commit() {
  buildah commit --quiet --rm "$container" "$1"
  container=
}

if ! buildah inspect --type image "$base" &>/dev/null; then
  container=$(buildah from scratch)
  debootstrap --variant=minbase "$suite" "$(buildah mount "$container")" ${MIRROR:+"$MIRROR"}
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  commit "$base"
fi
if ! buildah inspect --type image "$cuda" &>/dev/null; then
  container=$(buildah from --pull-never "$base")
  buildah copy --quiet "$container" "$toolkit" /usr/local/cuda
  commit "$cuda"
fi

# pip inside the build reaches what pip does here.
options=(--build-arg "BUILD_BASE=$cuda" --build-arg "RUNTIME_BASE=$base")
for name in PIP_CERT PIP_FIND_LINKS PIP_INDEX_URL PIP_EXTRA_INDEX_URL; do
  value=${!name:-}
  if [[ -e $value ]]; then
    options+=(--volume "$(realpath "$value"):/run/$name:ro")
    value=/run/$name
  fi
  [[ -z $value ]] || options+=(--build-arg "$name=$value")
done
buildah bud --pull-never --tag "$image" "${options[@]}" "$@" .

# An unknown user, no home, and nowhere to write, not even /tmp.
container=$(buildah from --pull-never "$image")
root=$(buildah mount "$container")
mapfile -t settings < <(buildah inspect --format '{{range .OCIv1.Config.Env}}{{println .}}{{end}}' "$container" | grep .)
mapfile -t default < <(buildah inspect --format '{{range .OCIv1.Config.Cmd}}{{println .}}{{end}}' "$container" | grep .)
confined() {
  # shellcheck disable=SC2016
  unshare --mount bash -ec '
    mount --bind "$0" "$0"
    mount -t proc proc "$0/proc"
    mount -o remount,bind,ro "$0"
    exec chroot --userspec=54321:54321 "$0" /usr/bin/env -i HOME=/nonexistent "$@"
  ' "$root" "${settings[@]}" "$@"
}
confined python -m gridkit.selftest
if { confined printenv LD_LIBRARY_PATH; confined /sbin/ldconfig -p; } | grep -E '/(compat|stubs)\b'; then
  echo "A compat or stubs folder is on the loader path." >&2
  exit 1
fi
if said=$(confined "${default[@]}" 2>&1) || [[ $said != *"--gpus"*"--nv"* ]]; then
  echo "Without a GPU, the default command must fail and say how to pass one. It said: $said" >&2
  exit 1
fi
echo "$image is built, and passes as an unknown user with a read-only root."
