"""The types of ops that treat each element by itself."""

# Those that are linear in all their inputs, and the rest.
LINEAR = "Add AddV2 AddN Sub Neg Identity StopGradient PreventGradient Snapshot"
NONLINEAR = """
    Abs Acos Asin Atan Cast Ceil CheckNumerics Cos Cosh Digamma Elu Erf Erfc Exp Expm1 Floor
    IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot OnesLike Reciprocal Relu Relu6 Rint
    Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square Tan Tanh ZerosLike
    Atan2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual LogicalAnd
    LogicalOr Maximum Minimum Mul MulNoNan NotEqual Pow RealDiv SquaredDifference Xdivy Xlogy
    EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SoftsignGrad SqrtGrad TanhGrad SelectV2 ClipByValue
"""
ELEMENTWISE = frozenset(f"{LINEAR} {NONLINEAR}".split())


def _both_kinds(names: str) -> frozenset:
    return frozenset(kind + name for name in names.split() for kind in ("Apply", "ResourceApply"))


# The optimizers' own kernels. Each takes the variable first, and then its slots.
ADAPTIVE_UPDATES = _both_kinds(
    """Adadelta Adagrad AdagradDA AdagradV2 Adam AdaMax AdamWithAmsgrad CenteredRMSProp Ftrl FtrlV2
    PowerSign ProximalAdagrad RMSProp"""
)
UPDATES = ADAPTIVE_UPDATES | _both_kinds(
    "AddSign GradientDescent KerasMomentum Momentum ProximalGradientDescent"
)
ASSIGNMENTS = frozenset(
    f"Assign{how}{kind}" for how in ("", "Add", "Sub") for kind in ("", "VariableOp")
)
LOOKUPS = frozenset(("Gather", "GatherV2", "ResourceGather"))  # They read rows of a table.
