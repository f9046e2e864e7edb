# shellcheck shell=bash
# Stock projects, as their own generators make them, and the npm SDKs, in $APPS. Needs install.sh.

APPS=$CACHE/apps
export NEXT_TELEMETRY_DISABLED=1 npm_config_audit=false npm_config_fund=false npm_config_loglevel=error

# Makes them afresh whenever this file has changed.
stock_apps() {
  cmp -s "${BASH_SOURCE[0]}" "$APPS/made-by" && return
  rm -rf "$APPS"
  mkdir -p "$APPS"
  (cd "$APPS" && vite_app && next_app && webpack_app 5 6 && webpack_app 6.5 8 && python_apps && vercel_sdks)
  cp "${BASH_SOURCE[0]}" "$APPS/made-by"
}

vite_app() {
  npx --yes create-vite@9.4.2 vite --template react --no-interactive >/dev/null &&
    npm install --prefix vite
}

# The empty template, because the full one fetches its fonts from the internet.
next_app() {
  npx --yes create-next-app@16.4.3 next --empty --js --app --no-tailwind --no-linter --no-src-dir --use-npm \
    --disable-git --yes >/dev/null
}

# webpack_app SERVER CLI: their versions. Each server writes its port into the bundle in a way of its own.
webpack_app() {
  mkdir "webpack-$1" && echo '{}' >"webpack-$1/package.json" &&
    npm install --prefix "webpack-$1" webpack@5 "webpack-cli@$2" "webpack-dev-server@$1"
}

python_apps() {
  python3 -m venv python &&
    python/bin/pip install --quiet django==5.2.20 jupyterlab==4.7.1 grpcio==1.86.1 grpcio-health-checking==1.86.1
}

vercel_sdks() {
  mkdir sdks && echo '{}' >sdks/package.json &&
    npm install --prefix sdks sandbox-1@npm:@vercel/sandbox@1.10.2 sandbox-5@npm:@vercel/sandbox@5.3.1
}
