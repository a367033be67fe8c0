"""Presk: the typed program as written, with Core's tensor ops in the bodies.

The builtin module holds `presk.module`, `presk.function` and `presk.config` ops, in any order, of
the main file and all its imports.

**Symbols.** A module or function has a symbol that is unique among its kind: its name in the source
(`Linear`, `Linear.apply`, `loss`), then `#` and anything if another file has that name too.

**Dimensions.** A function is generic in all that it declares. A dimension of another file is
spelled with a dot (`lib.T`); a call need not bind it, and it then is the entry's `T`. Open shapes
start with `core.types.PREFIX`, which has the label `.` in subscripts.
"""

from xdsl.ir import Dialect

from presk.dialects.presk import declarations, expressions, literals, types

PRESK = Dialect(
    "presk",
    [
        declarations.ModuleDefinitionOp,
        declarations.ParamOp,
        declarations.UseOp,
        declarations.FunctionDefinitionOp,
        declarations.ConfigOp,
        expressions.CallOp,
        expressions.StackCallOp,
        expressions.TupleOp,
        expressions.ProjectOp,
        expressions.FieldOp,
        expressions.LambdaOp,
        expressions.GradOp,
        expressions.VjpOp,
        expressions.JvpOp,
        expressions.ScanOp,
        expressions.ScanBackOp,
        expressions.LoopOp,
        expressions.ApplyOp,
        expressions.LiteralOp,
        expressions.ArithmeticOp,
        expressions.InjectOp,
        expressions.DropoutOp,
    ],
    [
        types.NumberType,
        types.TupleType,
        types.TreeType,
        types.ClosureType,
        types.UnknownType,
        literals.LiteralAttr,
        declarations.HeaderAttr,
        expressions.BindingsAttr,
    ],
)
