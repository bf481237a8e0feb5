"""Rewrites sm_100a PTX as sm_90a PTX that calls the functions of device/runtime.cu."""

import re
import zlib
from bisect import bisect
from typing import NamedTuple

KINDS = ["f16", "f8f6f4", "mxf8f6f4", "mxf4", "mxf4nvf4"]  # in the order of `Kind`
# For each scaled kind, the values per scale that each qualifier stands for.
_BLOCKS = {
    "mxf8f6f4": {None: 32, "block32": 32, "scale_vec::1X": 32},
    "mxf4": {None: 32, "block32": 32, "scale_vec::2X": 32},
    "mxf4nvf4": {"block32": 32, "scale_vec::2X": 32, "block16": 16, "scale_vec::4X": 16},
}
_STATEMENT = re.compile(
    r"(?:@(?P<guard>!?[%\w]+)\s+)?(?<![\w.$%])"
    r"(?P<opcode>(?:tcgen05|setmaxnreg|mbarrier|cp\.async\.bulk|clusterlaunchcontrol)\.[\w.:]+"
    r"|(?:add|sub|mul|fma)[\w.]*\.f32x2|ret\b|exit\b)"
    r"(?P<operands>[^;]*);"
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")

_CONTROLLED_START = (
    ".reg .b32 emu_ctaid, emu_ctas; .reg .pred emu_plays; call (emu_ctaid), emulate_start, (0);"
    "mov.u32 emu_ctas, %nctaid.x; setp.lt.u32 emu_plays, emu_ctaid, emu_ctas;"
    "@emu_plays bra emu_start; call emulate_exit, (0); ret; emu_start:"
)


class Unsupported(Exception):
    """The kernel holds an instruction, qualifier or operand that the emulator does not know."""


class Statement(NamedTuple):
    opcode: str
    operands: list[str]

    def __str__(self):
        return f"{self.opcode} {', '.join(self.operands)};"


def rewrite(ptx, replace):
    """Calls `replace(statement, line)` on each statement of interest; None keeps the statement."""
    ptx = re.sub(r"//.*", "", ptx)
    newlines = [match.start() for match in re.finditer("\n", ptx)]

    def substitute(match):
        statement = Statement(match["opcode"], _OPERAND.findall(match["operands"]))
        text = replace(statement, bisect(newlines, match.start()) + 1)
        if text is None:
            return match[0]
        if guard := match["guard"]:
            skip = guard[1:] if guard.startswith("!") else f"!{guard}"
            text = f"@{skip} bra skip_{match.start()}; {text} skip_{match.start()}:"
        return f"{{ {text} }}"

    return _STATEMENT.sub(substitute, ptx)


def items(vector):
    return [item.strip() for item in vector.strip("{}").split(",")]


class _Code:
    """The statements that replace one instruction, which pass `site` to say which it was."""

    def __init__(self, site):
        self.site, self.lines = site, []

    def add(self, line):
        self.lines.append(line)

    def new(self, bits, template=None):
        """A new register, which `template` sets."""
        name = f"emu_{len(self.lines)}"
        self.add(f".reg .b{bits} {name};")
        if template:
            self.add(template.replace("@@", name))
        return name

    def word(self, value):
        return self.new(32, f"mov.b32 @@, {value};")

    def long(self, value):
        return self.new(64, f"mov.b64 @@, {value};")

    def mask(self, value):
        return self.new(32, f"cvt.u32.u16 @@, {value};")

    def address(self, operand):
        """The value of ``[base]`` or ``[base+offset]``, in shared or tensor memory."""
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        move = "cvt.u32.u64" if base.startswith("%rd") else "mov.b32"
        return self.new(32, f"{move} @@, {base}; add.s32 @@, @@, {offset or 0};")

    def call(self, function, *arguments, result=None, guard=""):
        listed = ", ".join(map(str, (self.site, *arguments)))
        self.add(f"{guard}call {f'({result}), ' if result else ''}emulate_{function}, ({listed});")


def _alloc(code, form, destination, count):
    code.call("alloc", form["ctas"], code.address(destination), code.word(count))


def _dealloc(code, form, address, count):
    code.call("dealloc", code.word(address), code.word(count))


def _relinquish(code, form):
    code.add("call emulate_relinquish, ();")


def _mma(code, form, d, a, b, instruction, *rest):
    *middle, accumulate = rest
    block, scales, disabled = 0, [0, 0], code.word(0)
    shape = "".join(operand[0] for operand in middle)
    if form["scaled"]:
        block = _BLOCKS.get(form["kind"], {}).get(form["block"])
        known = block and shape == "[["
    else:
        known = form["kind"] not in _BLOCKS and shape in ("", "{")
    if not known or a.startswith("["):
        raise Unsupported
    if block:
        scales = [code.address(operand) for operand in middle]
    elif middle:
        for lanes in items(middle[0]):
            code.add(f"or.b32 {disabled}, {disabled}, {lanes};")
    code.call(
        "mma",
        *(form["ctas"], KINDS.index(form["kind"]), block),
        *(code.address(d), code.long(a), code.long(b), code.word(instruction), *scales, disabled),
        code.new(32, f"selp.b32 @@, 1, 0, {accumulate};"),
    )


def _cp(code, form, address, descriptor):
    code.call("cp", form["ctas"], code.address(address), code.long(descriptor))


def _commit(code, form, barrier, mask=None):
    code.call("commit", code.address(barrier), int(bool(mask)), code.mask(mask) if mask else 0)


def _ld(code, form, registers, address):
    first = code.new(64)
    code.call("ld", code.address(address), form["columns"], result=first)
    for i, register in enumerate(items(registers)):
        # Past the L1 cache, since the peer CTA's SM may have written the cell.
        code.add(f"ld.relaxed.gpu.b32 {register}, [{first}+{4 * i}];")


def _wait_ld(code, form):
    code.add("call emulate_wait_ld, ();")


def _packed(code, form, result, *inputs):
    pairs = [(code.new(32), code.new(32)) for _ in (result, *inputs)]
    for pair, value in zip(pairs[1:], inputs, strict=True):
        code.add(f"mov.b64 {{{', '.join(pair)}}}, {value};")
    for operands in zip(*pairs, strict=True):
        code.add(str(Statement(form.string.removesuffix("x2"), operands)))
    code.add(f"mov.b64 {result}, {{{', '.join(pairs[0])}}};")


def _try_cancel(code, form, response, barrier):
    code.call("try_cancel", code.address(response), code.address(barrier), int(bool(form["all"])))


def _query_cancel(code, form, result, response):
    low, high, flag, cta = code.new(64), code.new(64), code.new(32), code.new(32)
    code.add(f"mov.b128 {{{low}, {high}}}, {response}; mov.b64 {{{flag}, {cta}}}, {low};")
    if form["what"] == "is_canceled.pred":
        code.add(f"setp.ne.b32 {result}, {flag}, 0;")
    else:
        code.add(f"mov.b32 {result}, {cta if form['axis'] == 'x' else 0};")


def _nothing(code, form, *operands):
    pass


def _paired_load(code, form, destination, source, barrier, *rest):
    opcode = re.sub(r"\.cta_group::2|\.multicast::cluster", "", form.string)
    multicast = "multicast" in form.string
    mask, rest = (code.mask(rest[0]), rest[1:]) if multicast else (0, rest)
    target, relay = code.address(destination), code.new(32)
    code.call("relay_begin", code.long(source[1:].partition(",")[0]), result=relay)
    own = code.new(32, f"mov.u32 @@, %cluster_ctarank; mapa.shared::cluster.u32 @@, {target}, @@;")
    code.add(str(Statement(opcode, [f"[{own}]", source, f"[{relay}]", *rest])))
    code.call("relay_end", target, code.address(barrier), int(multicast), mask)


def _single_load(code, form, *operands):
    code.add(str(Statement(form.string.replace(".cta_group::1", ""), operands)))


def _bounded_wait(code, form, done, barrier, parity, *time_limit):
    address, phase = code.address(barrier), code.word(parity)
    # Never suspended, so that the warp is free to help with an MMA.
    code.add(str(Statement(form.string.replace("try_wait", "test_wait"), [done, barrier, parity])))
    code.call("waiting", address, phase, guard=f"@!{done} ")


def _exit(code, form):
    code.call("exit")
    code.add(f"{form.string};")


_GROUP = r"\.cta_group::(?P<ctas>[12])"
_ALIGNED = r"\.sync\.aligned"
_FORMS = {
    rf"tcgen05\.alloc{_GROUP}{_ALIGNED}\.shared::cta\.b32": _alloc,
    rf"tcgen05\.dealloc{_GROUP}{_ALIGNED}\.b32": _dealloc,
    rf"tcgen05\.relinquish_alloc_permit{_GROUP}{_ALIGNED}": _relinquish,
    rf"tcgen05\.mma{_GROUP}\.kind::(?P<kind>{'|'.join(KINDS)})"
    r"(?P<scaled>\.block_scale(\.(?P<block>block\d+|scale_vec::\dX))?)?"
    r"(\.collector::a::discard)?": _mma,
    rf"tcgen05\.cp{_GROUP}\.32x128b\.warpx4": _cp,
    rf"tcgen05\.commit{_GROUP}\.mbarrier::arrive::one\.shared::cluster"
    r"(\.multicast::cluster)?\.b64": _commit,
    rf"tcgen05\.ld{_ALIGNED}\.32x32b\.x(?P<columns>\d+)\.b32": _ld,
    rf"tcgen05\.wait::ld{_ALIGNED}": _wait_ld,
    r"(add|sub|mul|fma)[\w.]*\.f32x2": _packed,
    r"clusterlaunchcontrol\.try_cancel\.async\.shared::cta\.mbarrier::complete_tx::bytes"
    r"(?P<all>\.multicast::cluster::all)?\.b128": _try_cancel,
    r"clusterlaunchcontrol\.query_cancel\."
    r"(?P<what>is_canceled\.pred|get_first_ctaid::(?P<axis>[xyz])\.b32)\.b128": _query_cancel,
    r"tcgen05\.fence::(before|after)_thread_sync": _nothing,
    # The emulator's functions need registers in every warp, so each keeps an equal share.
    r"setmaxnreg\..*": _nothing,
    r"cp\.async\.bulk\.tensor\.\dd\.shared::\w+\.global(?!.*(gather|im2col)).*cta_group::2.*": (
        _paired_load
    ),
    r"cp\.async\.bulk\.tensor\..*cta_group::1.*": _single_load,
    r"mbarrier\.(try|test)_wait\.parity\..*shared.*": _bounded_wait,
    r"ret|exit": _exit,
}


def translate(ptx, runtime):
    """Joins one kernel to the runtime's PTX. Also returns the source of each site, by number.

    What is new in Blackwell and is neither translated nor refused here, ptxas rejects.
    """
    body = ptx[re.search(r"\.address_size 64", ptx).end() :]
    if len(re.findall(r"\.(?:entry|func)\b", body)) != 1:
        raise Unsupported("the module must be a single kernel that calls no function")
    sites = {}

    def replace(statement, line):
        source = f"line {line}: {statement}"
        code = _Code(zlib.crc32(source.encode()))
        try:
            for pattern, emit in _FORMS.items():
                if form := re.fullmatch(pattern, statement.opcode):
                    emit(code, form, *statement.operands)
                    sites[code.site] = source
                    return " ".join(code.lines)
            if statement.opcode.startswith("tcgen05"):
                raise Unsupported
        except Unsupported:
            raise Unsupported(f"{source} is not emulated") from None
        return None

    kernel = rewrite(ptx, replace).partition(".address_size 64")[2]
    start = "{ call emulate_enter, (); bar.sync 0;"
    if "clusterlaunchcontrol" in ptx:
        if "%clusterid" in kernel:
            raise Unsupported("%clusterid is not emulated under launch control")
        kernel, start = kernel.replace("%ctaid.x", "emu_ctaid"), start + _CONTROLLED_START
    return runtime + kernel.replace("{", start, 1), sites
