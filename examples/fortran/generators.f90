! random_number.
!
!   generators STEPS     runs until step STEPS, from the last save if there is one
program generators
    use, intrinsic :: iso_c_binding
    use, intrinsic :: iso_fortran_env, only: error_unit
    use rngckpt
    implicit none
    type(rngckpt_t) :: ctx
    real(c_double), target :: total = 0
    real(c_double) :: x
    integer(c_int64_t) :: step = 0, steps
    integer :: code, length, i
    character(:), allocatable :: checkpoint
    character(20) :: argument

    call get_command_argument(1, argument)
    read (argument, *) steps
    call check(rngckpt_open(ctx))
    call random_seed(size=length)
    call random_seed(put=[(104729*(rngckpt_rank(ctx) + 1) + i, i=1, length)])
    call check(rngckpt_add_random_number(ctx))
    call check(rngckpt_add_bytes(ctx, "total", c_loc(total), c_sizeof(total)))

    code = rngckpt_latest(ctx, checkpoint, step)
    if (code /= RNGCKPT_NONE) then
        call check(code)
        call check(rngckpt_restore(ctx, checkpoint, step))
    end if
    do while (step < steps)
        call random_number(x)
        total = total + x
        step = step + 1
        call check(rngckpt_fingerprint(ctx, step, "total", c_loc(total), c_sizeof(total)))
    end do
    call check(rngckpt_save(ctx, "", step))
    print "(i0, a, z16)", rngckpt_rank(ctx), " result ", total
    call rngckpt_close(ctx)

contains

    subroutine check(status)
        integer, intent(in) :: status
        if (status == RNGCKPT_OK) return
        write (error_unit, "(a)") rngckpt_message(ctx)
        stop 1
    end subroutine
end program
