#!/usr/bin/env bash
# Installs the committed code as a user would, from a wheel and from a git URL, and runs the quickstart from each.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$repository" source
"$repository/.venv/bin/python" -m build --outdir dist source > build.log
rm -rf source
echo 'raise SystemExit("the user'"'"'s callbacks.py was imported")' > callbacks.py

for package in dist/*.whl "git+file://$repository"; do
    echo "Installing $package"
    "${PYTHON:-python3}" -m venv --clear environment
    environment/bin/python -m pip install --quiet --no-compile "$package"
    environment/bin/python -m ssl_framework fit -c quickstart  # as a module, the working directory is on the path
    environment/bin/ssl-framework --version
done
