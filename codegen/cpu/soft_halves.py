"""The float16 conversions that LLVM calls where x86 has no instruction for them.

They belong to a C compiler's support library, which a Python process need not have loaded.
"""

SOURCE = f"""
define float @__extendhfsf2(half %x) nounwind {{
  %narrow = bitcast half %x to i16
  %bits = sext i16 %narrow to i32
  %sign = and i32 %bits, {-(2**31)}
  %size = and i32 %bits, {0x7FFF}
  %moved = shl i32 %size, 13
  %small = bitcast i32 %moved to float
  %scaled = fmul float %small, {2**112}.0
  %finite = bitcast float %scaled to i32
  %endless = or i32 %moved, {0x7F800000}
  %is_finite = icmp ult i32 %size, {0x7C00}
  %unsigned = select i1 %is_finite, i32 %finite, i32 %endless
  %signed = or i32 %unsigned, %sign
  %result = bitcast i32 %signed to float
  ret float %result
}}

define half @__truncsfhf2(float %x) nounwind {{
  %bits = bitcast float %x to i32
  %size = and i32 %bits, {0x7FFFFFFF}
  ; Adding a half rounds to the spacing of subnormal halves.
  %positive = bitcast i32 %size to float
  %raised = fadd float %positive, 0.5
  %subnormal = bitcast float %raised to i32
  ; To nearest, ties to even, with the exponent's bias changed.
  %kept = lshr i32 %size, 13
  %odd = and i32 %kept, 1
  %nudged = add i32 %size, %odd
  %rebiased = add i32 %nudged, {0xFFF - (112 << 23)}
  %normal = lshr i32 %rebiased, 13
  %is_small = fcmp olt float %positive, {2.0**-14}
  %in_range = select i1 %is_small, i32 %subnormal, i32 %normal
  %is_large = fcmp oge float %positive, 65536.0
  %number = select i1 %is_large, i32 {0x7C00}, i32 %in_range
  %is_nan = fcmp uno float %x, 0.0
  %unsigned = select i1 %is_nan, i32 {0x7E00}, i32 %number
  %top = lshr i32 %bits, 16
  %sign = and i32 %top, {0x8000}
  %signed = or i32 %unsigned, %sign
  %narrow = trunc i32 %signed to i16
  %result = bitcast i16 %narrow to half
  ret half %result
}}
"""
