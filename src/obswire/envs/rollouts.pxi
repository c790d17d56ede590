# A collector's loop: from one call of the policy to the next. _blocks.py describes its columns.

cdef enum:
    SCORES = 3  # from the end
    EPISODES = 2
    TIMES = 1

cdef uint64_t POLL_INTERVAL = OW_SECOND // 20


@cython.final
cdef class RolloutLoop:
    """A worker's environments, and what they carry from one piece of a rollout to the next."""

    cdef readonly object state  # the policy's, for the next step
    cdef list envs
    cdef Py_ssize_t first_env
    cdef object layout, policy
    cdef PolicyOutputs outputs
    cdef tuple last  # the newest row of a block
    cdef list reset_infos  # of the episodes that the next step begins
    cdef int64_t next_episode
    cdef Py_ssize_t env_at_work  # whose method is running or has raised; or -1

    def __init__(
        self, list envs, Py_ssize_t first_env, layout, tuple last, policy, PolicyOutputs outputs,
        int64_t first_episode,
    ):
        self.envs, self.first_env, self.layout, self.last = envs, first_env, layout, last
        self.policy, self.outputs = policy, outputs
        self.next_episode, self.env_at_work = first_episode, -1

    def take_env_at_work(self):
        """After an error: the index of the environment that it came from, or -1."""
        index, self.env_at_work = self.env_at_work, -1
        return index

    def reset(self, list seeds):
        cdef StepResults results = StepResults(self.layout, self.first_env, self.last)
        cdef Py_ssize_t index, count = len(self.last)
        for index in range(len(self.envs)):
            self.env_at_work = index
            observation, info = self.envs[index].reset(seed=seeds[index])
            results.write_observation(index, observation)
            results.write_info(index, info, None)
            self.last[count - EPISODES][index] = self.next_episode
            self.last[count - TIMES][index] = 0
            self.next_episode += 1
        self.env_at_work, self.reset_infos = -1, results.infos
        self.state = self.outputs.first_state()

    def batched(self, list observations, tuple columns):
        """`columns`, with these observations in their rows."""
        cdef StepResults results = StepResults(self.layout, 0, columns)
        for row, (index, observation) in enumerate(observations):
            self.env_at_work = index
            results.write_observation(row, observation)
        self.env_at_work = -1
        return columns

    def run(self, tuple block, Py_ssize_t most_bytes, pack, poll):
        """Fill a block, or stop early once the rest has `most_bytes`. `poll` is called now and then.

        Returns the policy's columns for each step, `(index, observation)` for each episode that
        has ended, and `(step, pack(infos))` for the steps' infos and for the resets'.
        """
        cdef Py_ssize_t count = len(self.envs), steps = len(block[REWARDS]) - 1, step, row = 0
        cdef tuple flat = tuple([
            column.reshape((steps + 1) * count, *column.shape[2:]) for column in block
        ])
        cdef StepResults results = StepResults(self.layout, 0, flat)
        cdef list outputs = [], finals = [], infos = [], reset_infos = [], ended
        cdef Py_ssize_t row_bytes = sum([bytes_in(column) for column in self.last]) // count
        cdef uint64_t next_poll = ow_os_now() + POLL_INTERVAL
        place(flat, 0, self.last)
        self.outputs.size_bytes = 0
        for step in range(steps):
            self.add_packed(reset_infos, step, self.reset_infos, pack)
            observations = self.layout.observations(rows_from(flat, row, count, self.layout))
            if self.state is None:
                columns = self.outputs.columns(self.policy(observations))
            else:
                columns = self.outputs.columns(self.policy(observations, self.state))
                state = self.outputs.take_state(columns)
            outputs.append(columns)
            row += count
            ended = self.step_all(results, row, singles(snapshot(columns["action"])))
            if self.state is not None:
                self.state = self.outputs.state_from(state, ended)
            self.add_packed(infos, step, self.sort_infos(results, row, finals), pack)
            if self.outputs.size_bytes + len(finals) * row_bytes > most_bytes:
                break
            if ow_os_now() > next_poll:
                poll()
                next_poll = ow_os_now() + POLL_INTERVAL
        place(self.last, 0, tuple([column[row : row + count] for column in flat]))
        return outputs, finals, infos, reset_infos

    cdef list step_all(self, StepResults results, Py_ssize_t first_row, actions):
        """Write the rows from `first_row` on. Returns the environments whose episodes have ended."""
        cdef tuple columns = results.columns
        cdef double* scores = <double*>data_of(columns[len(columns) - SCORES])
        cdef int64_t* episodes = <int64_t*>data_of(columns[len(columns) - EPISODES])
        cdef int64_t* times = <int64_t*>data_of(columns[len(columns) - TIMES])
        cdef Py_ssize_t row = first_row, before
        cdef list ended = []
        for action in actions:
            self.env_at_work, before = row - first_row, row - len(self.envs)
            results.step(row, self.envs[self.env_at_work], action, False, True)
            scores[row] = results.rewards[row] + (scores[before] if times[before] else 0)
            if results.has_ended(row):
                episodes[row], times[row] = self.next_episode, 0
                self.next_episode += 1
                ended.append(self.env_at_work)
            else:
                episodes[row], times[row] = episodes[before], times[before] + 1
            row += 1
        self.env_at_work = -1
        return ended

    cdef list sort_infos(self, StepResults results, Py_ssize_t first_row, list finals):
        """Returns a step's own infos. Those of its resets wait for the next step."""
        cdef list own = []
        self.reset_infos = []
        for row, info, final in results.infos:
            index = row - first_row
            if final is not None:
                if info:
                    self.reset_infos.append((self.first_env + index, info, None))
                finals.append((index, final[0]))
                info = final[1]
            if info:
                own.append((self.first_env + index, info, None))
        results.infos.clear()
        return own

    cdef int add_packed(self, list packed, Py_ssize_t step, list infos, pack) except -1:
        if not infos:
            return 0
        try:
            data = pack(infos)
        except Exception:  # find out whose it is
            for info in infos:
                self.env_at_work = info[0] - self.first_env
                pack([info])
            raise
        packed.append((step, data))
        self.outputs.size_bytes += len(data)
        return 0


cdef list rows_from(tuple columns, Py_ssize_t row, Py_ssize_t count, layout):
    """Copies of these rows of the observations' columns, for a policy that may change them."""
    copies = [snapshot(column[row : row + count]) for column in layout.leaves_in(columns)]
    return [None] * FIRST_LEAF + copies
