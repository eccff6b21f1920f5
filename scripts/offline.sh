# For gpu.sh: gather what an offline node lacks, and install it there.
# The node has Python 3.12, torch with its Triton, transformers and a C++ compiler.

# Newer pips reject the metadata of omegaconf 2.0.
old_pip='pip<24.1'
# All that the stages import, beyond what torch and transformers bring. They translate no documents.
packed_wheels=(
    absl-py babel bitarray cffi click cloudpickle colorama contourpy cycler Cython defusedxml
    execnet fonttools hydra-core hypothesis iniconfig joblib kiwisolver lxml matplotlib mock nltk
    omegaconf pillow platformdirs pluggy portalocker protobuf pycparser pyparsing pytest
    pytest-xdist python-dateutil sacrebleu sacremoses sentencepiece six sortedcontainers
    subword-nmt tabulate
    # An older setuptools rejects the metadata of specdec.
    "$old_pip" 'setuptools>=77,<81'
)
# These are plain Python, but published only as source.
built_wheels=(antlr4-python3-runtime rouge_score)
# Large files that no stage loads, or that have a twin in plain Python.
left_out=(
    'site/Cython/*.so' 'site/fontTools/*.'{c,so} 'site/lxml/objectify.*' 'site/PIL/_avif.*'
    'site/pillow.libs/lib'{avif,harfbuzz}'*' 'site/babel/locale-data/'{'[!er]*','e[!n]*','*_*'}
    'site/matplotlib/mpl-data/'{sample_data,fonts/ttf/DejaVu{Serif,SansMono}'-*'} '*.exe' '*.pyi'
)
packages=packages.tar.xz
multi30k_url=https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/raw

# make_pack PACK [CORPUS]
make_pack() {
    local corpus=$2 name
    [[ -e $1 && $(ls -A "$1") ]] && fail "$1 is not empty"
    sources=$(mktemp -d)
    trap 'rm -rf "$sources"' EXIT
    # It is moved into place at the end, so that a pack is whole or absent.
    local pack=$sources/pack
    mkdir -p "$pack/multi30k"
    local -A published=([train]=train [valid]=val [test]=test_2016_flickr)
    for name in {train,valid,test}.{en,de}; do
        if [[ $corpus ]]; then
            gzip -dcf "$(corpus_file "$corpus" "$name")" | gzip -9 >"$pack/multi30k/$name.gz"
        else
            curl -fsSL "$multi30k_url/${published[${name%.*}]}.${name#*.}.gz" \
                -o "$pack/multi30k/$name.gz" || fail "cannot download Multi30k: give --corpus"
        fi
    done

    "${PYTHON:-python3}" -m venv "$sources/venv"
    local pip=("$sources/venv/bin/python" -m pip --quiet --disable-pip-version-check)
    "${pip[@]}" install "$old_pip"
    local pinned=(--no-deps --constraint "$root/constraints.txt")
    "${pip[@]}" wheel "${pinned[@]}" --wheel-dir "$sources" "${built_wheels[@]}"
    "${pip[@]}" install "${pinned[@]}" --target "$sources/site" --no-compile --python-version 3.12 \
        --platform=manylinux{2014,_2_28}_"$(uname -m)" "${packed_wheels[@]}" "$sources"/*.whl
    "${pip[@]}" download "${pinned[@]}" --dest "$sources" --no-binary fairseq fairseq
    mkdir "$sources/fairseq"
    tar -xf "$sources"/fairseq-*.tar.gz -C "$sources/fairseq" --strip-components 1 --exclude examples
    # One archive of the unpacked wheels is far smaller than the wheels.
    tar -c -C "$sources" "${left_out[@]/#/--exclude=}" site fairseq |
        xz --x86 --lzma2=preset=9 >"$pack/$packages"
    mkdir -p "$1"
    mv "$pack/multi30k" "$pack/$packages" "$1"
    echo "$1 is ready: $(du -s --si --apparent-size "$1" | cut -f1)B" >&2
}

# install_pack PACK VENV: an environment on top of that of `python`, which is left as it is.
install_pack() {
    local pack=$1 venv=$2 version
    [[ -e $venv/installed-from && $(<"$venv/installed-from") == "$root $pack" ]] && return
    version=$(python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    [[ $version == 3.12 ]] || fail "the pack is for Python 3.12, and \`python\` is $version"
    echo "== install" >&2
    python -m venv --clear --without-pip "$venv"
    tar -xf "$pack/$packages" -C "$venv"
    # --system-site-packages would skip the packages of an environment that `python` is in.
    python -c 'import sys; print(sys.argv[1], *filter(None, sys.path), sep="\n")' \
        "$venv/site" >"$venv/lib/python3.12/site-packages/others.pth"

    local install=("$venv/bin/python" -m pip install --quiet --no-index --no-deps)
    install+=(--no-build-isolation --ignore-installed)
    mkdir "$venv/hidden"
    # If it finds torch, fairseq builds more extensions, and one of those lacks its source.
    echo 'raise ImportError' >"$venv/hidden/torch.py"
    PYTHONPATH=$venv/hidden "${install[@]}" "$venv/fairseq" &
    "${install[@]}" --editable "$root"
    wait $!
    echo "$root $pack" >"$venv/installed-from"
}
