import pytest

from plugins.cuda.machine_code import overwritten_operands

# Two groups take turns, with their weights in R40 to R43 and R44 to R47.
LOOP = """
.L_x_0:
    /*0000*/      {first} ;
    /*0010*/      HGMMA.64x32x16.F32 R24, R40, gdesc[UR8], R24, gsb0 ;
    /*0020*/      WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
    /*0030*/      HGMMA.64x32x16.F32 R24, R44, gdesc[UR8], R24, gsb0 ;
    /*0040*/      WARPGROUP.DEPBAR.LE gsb0, {pending} ;
    /*0050*/ @!P0 BRA `(.L_x_0) ;
    /*0060*/      EXIT ;
"""


@pytest.mark.parametrize(
    "first",
    ["MOV R47, R8", "MOV R39, R8", "LDG.E.64 R44, desc[UR4][R2.64]", "LOP3.LUT P1, R45, R8"],
)
def test_a_write_to_a_running_group_is_found_around_the_loop(first):
    assert overwritten_operands(LOOP.format(first=first, pending="0x1")) == [first]
    assert overwritten_operands(LOOP.format(first=first, pending="0x0")) == []


@pytest.mark.parametrize(
    "first", ["MOV R43, R8", "MOV R48, R44", "STS [R2], R44", "ISETP.GE.AND P0, PT, R44, R2, PT"]
)
def test_reads_and_the_registers_of_a_finished_group_are_allowed(first):
    assert overwritten_operands(LOOP.format(first=first, pending="0x1")) == []
