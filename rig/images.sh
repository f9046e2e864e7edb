# shellcheck shell=bash
# Builds images from this machine's own programs, since the private engine can pull none.

# add_program ROOT PROGRAM: into /bin, with the libraries that it loads.
add_program() {
  local library
  install -D "$2" "$1/bin/${2##*/}"
  for library in $(ldd "$2" | grep -o '/[^ ]*'); do
    install -D "$library" "$1$library"
  done
}

# shell_root NAME: prints the path of a new root with BusyBox, and a user named app.
shell_root() {
  local root=$RIG_FOLDER/roots/$1 applet
  install -D /bin/busybox "$root/bin/busybox"
  for applet in $(/bin/busybox --list | grep -vx busybox); do
    ln -s busybox "$root/bin/$applet"
  done
  mkdir -p "$root"/{etc,root,srv,usr}
  ln -s ../bin "$root/usr/bin"
  install -d -m 1777 "$root/tmp"
  printf '%s\n' root:x:0:0::/root:/bin/sh app:x:1000:1000::/home/app:/bin/sh >"$root/etc/passwd"
  printf '%s\n' root:x:0: app:x:1000: video:x:44:app >"$root/etc/group"
  echo "$root"
}

# import_root ROOT IMAGE [DOCKERFILE LINE]...
import_root() {
  local root=$1 image=$2 line changes=()
  for line in 'ENV PATH=/bin' "${@:3}"; do
    changes+=(--change "$line")
  done
  tar --create --directory "$root" . | docker import "${changes[@]}" - "$image" >/dev/null
}

# test_app_images PROGRAM
test_app_images() {
  local root bare=$RIG_FOLDER/roots/bare
  root=$(shell_root app)
  add_program "$root" "$1"
  import_root "$root" rig-app
  import_root "$root" rig-user 'USER app'
  # shellcheck disable=SC2016 # for the image's shell
  import_root "$root" rig-entrypoint 'ENV FROM_IMAGE=yes' 'WORKDIR /srv' 'EXPOSE 8080 53/udp' 'CMD ["test-app 0.0.0.0:8080"]' \
    'ENTRYPOINT ["sh", "-c", "chown app /srv && chown app /proc/self/fd/1 && exec su -p app -c \"exec $0 >/dev/stdout\""]'
  install -D -o 1000 -g 1000 /dev/null "$root/workspace/from-image"
  chown 1000:1000 "$root/workspace"
  import_root "$root" rig-volumes 'USER app' 'VOLUME /data'

  install -D /bin/busybox "$bare/httpd"
  mkdir "$bare/www"
  echo bare >"$bare/www/index.html"
  import_root "$bare" rig-bare 'CMD ["/httpd", "-f", "-p", "80", "-h", "/www"]' 'EXPOSE 80'
}

# node_image IMAGE [APP]: Node and npm, and the app's folder as /workspace.
node_image() {
  local root
  root=$(shell_root "$1")
  add_program "$root" "$(command -v node)"
  # Native modules load these, which newer C libraries keep only as empty shells.
  ldconfig -p | grep -oE '/.*/lib(dl|rt|pthread|util)\.so\.[0-9]+$' | xargs -I{} install -D {} "$root{}"
  if (($# > 1)); then
    cp -rL "$(dirname "$(realpath "$(command -v npm)")")/.." "$root/npm"
    ln -s /npm/bin/npm-cli.js "$root/bin/npm"
    cp -a "$2" "$root/workspace"
  fi
  import_root "$root" "$1"
}

# Node, and the GNU programs that the SDKs' file calls run.
sdk_image() {
  local root program
  root=$(shell_root rig-sdk)
  for program in node stat find; do
    add_program "$root" "$(type -P "$program")"
  done
  import_root "$root" rig-sdk
}
