! librngckpt for Fortran 2008. Compile this file with the program, since a compiled module fits only one compiler.
! Each procedure is the C function of the same name, without the err argument: rngckpt_message gives the text.
module rngckpt
    use, intrinsic :: iso_c_binding
    use, intrinsic :: iso_fortran_env, only: compiler_version
    implicit none
    private
    public :: rngckpt_open, rngckpt_close, rngckpt_message, rngckpt_rank, rngckpt_world_size
    public :: rngckpt_add_bytes, rngckpt_add_random_number, rngckpt_fingerprint
    public :: rngckpt_save, rngckpt_latest, rngckpt_restore, rngckpt_mark, rngckpt_restore_mark, rngckpt_should_stop

    integer, parameter, public :: RNGCKPT_OK = 0, RNGCKPT_NONE = 1

    type, bind(c) :: error_t
        integer(c_int) :: code = 0, rank = -1
        character(kind=c_char) :: text(1024) = c_null_char
    end type

    type, bind(c) :: generator_t
        integer(c_size_t) :: size
        type(c_ptr) :: kind
        type(c_funptr) :: get, set, seed
    end type

    type, public :: rngckpt_t
        private
        type(c_ptr) :: ctx = c_null_ptr
        type(error_t) :: err
    end type

    interface
        type(c_ptr) function c_open(opts, err) bind(c, name="rngckpt_open")
            import
            type(c_ptr), value :: opts
            type(error_t) :: err
        end function
        subroutine c_close(ctx) bind(c, name="rngckpt_close")
            import
            type(c_ptr), value :: ctx
        end subroutine
        type(c_ptr) function c_info(ctx) bind(c, name="rngckpt_info")
            import
            type(c_ptr), value :: ctx
        end function
        integer(c_int) function c_add_bytes(ctx, name, state, size, err) bind(c, name="rngckpt_add_bytes")
            import
            type(c_ptr), value :: ctx, state
            character(kind=c_char), intent(in) :: name(*)
            integer(c_size_t), value :: size
            type(error_t) :: err
        end function
        integer(c_int) function c_add_generator(ctx, name, generator, arg, err) bind(c, name="rngckpt_add_generator")
            import
            type(c_ptr), value :: ctx, arg
            character(kind=c_char), intent(in) :: name(*)
            type(generator_t), intent(in) :: generator
            type(error_t) :: err
        end function
        integer(c_int) function c_save(ctx, checkpoint, step, err) bind(c, name="rngckpt_save")
            import
            type(c_ptr), value :: ctx
            character(kind=c_char), intent(in) :: checkpoint(*)
            integer(c_int64_t), value :: step
            type(error_t) :: err
        end function
        integer(c_int) function c_restore(ctx, checkpoint, step, err) bind(c, name="rngckpt_restore")
            import
            type(c_ptr), value :: ctx
            character(kind=c_char), intent(in) :: checkpoint(*)
            integer(c_int64_t), value :: step
            type(error_t) :: err
        end function
        integer(c_int) function c_latest(ctx, checkpoint, size, step, err) bind(c, name="rngckpt_latest")
            import
            type(c_ptr), value :: ctx
            character(kind=c_char) :: checkpoint(*)
            integer(c_size_t), value :: size
            integer(c_int64_t) :: step
            type(error_t) :: err
        end function
        integer(c_int) function c_fingerprint(ctx, step, name, data, size, err) bind(c, name="rngckpt_fingerprint")
            import
            type(c_ptr), value :: ctx, data
            integer(c_int64_t), value :: step
            character(kind=c_char), intent(in) :: name(*)
            integer(c_size_t), value :: size
            type(error_t) :: err
        end function
        integer(c_int) function c_mark(ctx, step, err) bind(c, name="rngckpt_mark")
            import
            type(c_ptr), value :: ctx
            integer(c_int64_t), value :: step
            type(error_t) :: err
        end function
        integer(c_int) function c_restore_mark(ctx, step, err) bind(c, name="rngckpt_restore_mark")
            import
            type(c_ptr), value :: ctx
            integer(c_int64_t) :: step
            type(error_t) :: err
        end function
        integer(c_int) function c_should_stop(ctx, stop, err) bind(c, name="rngckpt_should_stop")
            import
            type(c_ptr), value :: ctx
            integer(c_int) :: stop
            type(error_t) :: err
        end function
    end interface

contains

    function from_c(letters) result(text)
        character(kind=c_char), intent(in) :: letters(:)
        character(:), allocatable :: text
        integer :: length
        length = findloc(letters, c_null_char, dim=1) - 1
        allocate (character(length) :: text)
        text = transfer(letters(:length), text)
    end function

    integer function rngckpt_open(self) result(code)
        type(rngckpt_t), intent(out) :: self
        self%ctx = c_open(c_null_ptr, self%err)
        code = self%err%code
    end function

    subroutine rngckpt_close(self)
        type(rngckpt_t), intent(inout) :: self
        call c_close(self%ctx)
        self%ctx = c_null_ptr
    end subroutine

    ! The text of the last call's failure.
    function rngckpt_message(self) result(text)
        type(rngckpt_t), intent(in) :: self
        character(:), allocatable :: text
        text = from_c(self%err%text)
    end function

    integer function info_field(self, field)
        type(rngckpt_t), intent(in) :: self
        integer, intent(in) :: field
        integer(c_int32_t), pointer :: fields(:)
        call c_f_pointer(c_info(self%ctx), fields, [2])
        info_field = fields(field)
    end function

    integer function rngckpt_rank(self)
        type(rngckpt_t), intent(in) :: self
        rngckpt_rank = info_field(self, 1)
    end function

    integer function rngckpt_world_size(self)
        type(rngckpt_t), intent(in) :: self
        rngckpt_world_size = info_field(self, 2)
    end function

    ! Pass c_loc(x) and c_sizeof(x) of a variable with the target attribute.
    integer function rngckpt_add_bytes(self, name, state, size) result(code)
        type(rngckpt_t), intent(inout) :: self
        character(*), intent(in) :: name
        type(c_ptr), intent(in) :: state
        integer(c_size_t), intent(in) :: size
        code = c_add_bytes(self%ctx, trim(name)//c_null_char, state, size, self%err)
    end function

    integer function seed_length()
        call random_seed(size=seed_length)
    end function

    integer(c_size_t) function seed_bytes()
        seed_bytes = seed_length()*(storage_size(0)/8)
    end function

    ! The members of rngckpt_generator_t.
    integer(c_int) function get_seed(arg, state, size, err) bind(c, name="")
        type(c_ptr), value :: arg, state, err
        integer(c_size_t), intent(inout) :: size
        integer, pointer :: words(:)
        if (size >= seed_bytes()) then
            call c_f_pointer(state, words, [seed_length()])
            call random_seed(get=words)
        end if
        size = seed_bytes()
        get_seed = 0
    end function

    integer(c_int) function put_seed(arg, state, size, err) bind(c, name="")
        type(c_ptr), value :: arg, state, err
        integer(c_size_t), value :: size
        integer, pointer :: words(:)
        put_seed = 1
        if (size /= seed_bytes()) return
        call c_f_pointer(state, words, [seed_length()])
        call random_seed(put=words)
        put_seed = 0
    end function

    integer(c_int) function new_seed(arg, seed, err) bind(c, name="")
        type(c_ptr), value :: arg, err
        integer(c_int32_t), intent(in) :: seed(8)
        integer :: i
        call random_seed(put=[(int(seed(mod(i, 8) + 1)), i=0, seed_length() - 1)])
        new_seed = 0
    end function

    ! Register the generator behind random_number, as the calling thread sees it. The kind names the compiler's maker.
    integer function rngckpt_add_random_number(self) result(code)
        type(rngckpt_t), intent(inout) :: self
        character(*), parameter :: compiler = compiler_version()//" "
        character(kind=c_char, len=64), target :: kind
        type(generator_t) :: generator
        kind = "fortran."//compiler(:min(index(compiler, " ") - 1, 40))//c_null_char
        generator = generator_t(c_sizeof(generator), c_loc(kind(1:1)), c_funloc(get_seed), c_funloc(put_seed), &
                                c_funloc(new_seed))
        code = c_add_generator(self%ctx, "fortran.random_number"//c_null_char, generator, c_null_ptr, self%err)
    end function

    ! An empty checkpoint puts the manifest in the job's directory.
    integer function rngckpt_save(self, checkpoint, step) result(code)
        type(rngckpt_t), intent(inout) :: self
        character(*), intent(in) :: checkpoint
        integer(c_int64_t), intent(in) :: step
        code = c_save(self%ctx, trim(checkpoint)//c_null_char, step, self%err)
    end function

    integer function rngckpt_latest(self, checkpoint, step) result(code)
        type(rngckpt_t), intent(inout) :: self
        character(:), allocatable, intent(out) :: checkpoint
        integer(c_int64_t), intent(inout) :: step
        character(kind=c_char) :: path(4096)
        path = c_null_char
        code = c_latest(self%ctx, path, c_sizeof(path), step, self%err)
        checkpoint = from_c(path)
    end function

    integer function rngckpt_restore(self, checkpoint, step) result(code)
        type(rngckpt_t), intent(inout) :: self
        character(*), intent(in) :: checkpoint
        integer(c_int64_t), intent(in) :: step
        code = c_restore(self%ctx, trim(checkpoint)//c_null_char, step, self%err)
    end function

    ! Pass c_loc(x) and c_sizeof(x), as for rngckpt_add_bytes.
    integer function rngckpt_fingerprint(self, step, name, data, size) result(code)
        type(rngckpt_t), intent(inout) :: self
        integer(c_int64_t), intent(in) :: step
        character(*), intent(in) :: name
        type(c_ptr), intent(in) :: data
        integer(c_size_t), intent(in) :: size
        code = c_fingerprint(self%ctx, step, trim(name)//c_null_char, data, size, self%err)
    end function

    integer function rngckpt_mark(self, step) result(code)
        type(rngckpt_t), intent(inout) :: self
        integer(c_int64_t), intent(in) :: step
        code = c_mark(self%ctx, step, self%err)
    end function

    integer function rngckpt_restore_mark(self, step) result(code)
        type(rngckpt_t), intent(inout) :: self
        integer(c_int64_t), intent(inout) :: step
        code = c_restore_mark(self%ctx, step, self%err)
    end function

    integer function rngckpt_should_stop(self, stop) result(code)
        type(rngckpt_t), intent(inout) :: self
        logical, intent(out) :: stop
        integer(c_int) :: answer
        answer = 0
        code = c_should_stop(self%ctx, answer, self%err)
        stop = answer /= 0
    end function
end module
