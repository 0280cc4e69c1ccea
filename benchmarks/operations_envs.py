"""
Three operations problems with action masks and unscaled units, each with a heuristic that a practitioner would use.

Their random draws do not depend on the actions, so policies that are evaluated on one seed meet the same events.
"""

import math
from abc import ABC, abstractmethod
from itertools import combinations, product
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

EPISODE_LENGTH = 100


class OperationsEnv(gym.Env, ABC):
    """An illegal action has the effect of action 0, which does nothing, and sets ``info["is_illegal"]``."""

    #: The candidates for the parameters of ``select_heuristic_action``
    heuristic_grid: ClassVar[list[tuple[float, ...]]]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._reset_state()
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        is_illegal = not self.action_masks()[action]
        profit = self._simulate_period(0 if is_illegal else int(action))
        return self._get_observation(), float(profit), False, False, {"is_illegal": is_illegal}

    @abstractmethod
    def action_masks(self) -> list[bool]: ...

    @abstractmethod
    def select_heuristic_action(self, *parameters: float) -> int: ...

    @abstractmethod
    def _reset_state(self) -> None: ...

    @abstractmethod
    def _simulate_period(self, action: int) -> float: ...

    @abstractmethod
    def _get_observation(self) -> np.ndarray: ...


class InventoryEnv(OperationsEnv):
    """
    Orders 0 to 7 pallets a day, which are on sale two days later. Unmet demand is lost.

    Demand is Poisson, around a forecast that follows an AR(1) process. Stock and open orders must fit the warehouse.
    The observation is the stock, the open order and the forecast, all in items.
    """

    CAPACITY, PALLET_SIZE, MEAN_DEMAND = 1000, 100, 150
    PRICE, UNIT_COST, DELIVERY_COST, HOLDING_COST = 40, 20, 1500, 2
    heuristic_grid: ClassVar = list(combinations(range(100, CAPACITY + 1, 50), 2))

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, (3,))
        self.action_space = spaces.Discrete(8)

    def action_masks(self) -> list[bool]:
        free_space = self.CAPACITY - self._stock - self._open_order
        return [count * self.PALLET_SIZE <= free_space for count in range(self.action_space.n)]

    def select_heuristic_action(self, reorder_point: float, order_up_to_level: float) -> int:
        """The (s, S) policy."""
        position = self._stock + self._open_order
        count = round((order_up_to_level - position) / self.PALLET_SIZE) if position <= reorder_point else 0
        return min(count, sum(self.action_masks()) - 1)

    def _reset_state(self) -> None:
        self._stock, self._open_order, self._forecast = 400, 0, float(self.MEAN_DEMAND)

    def _simulate_period(self, action: int) -> float:
        sales = min(self._stock, self.np_random.poisson(self._forecast))
        order = action * self.PALLET_SIZE
        cost = self.UNIT_COST * order + self.DELIVERY_COST * (order > 0) + self.HOLDING_COST * (self._stock - sales)
        self._stock, self._open_order = self._stock - sales + self._open_order, order
        self._forecast = max(10, 0.9 * self._forecast + 0.1 * self.MEAN_DEMAND + self.np_random.normal(0, 35))
        return self.PRICE * sales - cost

    def _get_observation(self) -> np.ndarray:
        return np.array([self._stock, self._open_order, self._forecast], np.float32)


class MaintenanceEnv(OperationsEnv):
    """
    Sends one crew to one of four machines, or waits. A service takes a day, and the repair of a failure three.

    Wear lowers a machine's output and raises its probability of failure. The product's price follows an AR(1) process.
    A busy crew cannot be sent. The observation is each machine's wear in hours and whether it has failed, the days
    until the crew is free, and the price.
    """

    OUTPUTS = (10, 20, 30, 40)
    MEAN_PRICE, SERVICE_COST, REPAIR_COST, REPAIR_DAYS, LIFE_HOURS = 50, 800, 3000, 3, 500
    # A threshold for each machine, which does not rise with its output
    heuristic_grid: ClassVar = [
        thresholds
        for thresholds in product(range(100, 401, 50), repeat=len(OUTPUTS))
        if sorted(thresholds, reverse=True) == list(thresholds)
    ]

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, (2 * len(self.OUTPUTS) + 2,))
        self.action_space = spaces.Discrete(1 + len(self.OUTPUTS))

    def action_masks(self) -> list[bool]:
        return [True, *[self._busy_days == 0] * len(self.OUTPUTS)]

    def select_heuristic_action(self, *thresholds: float) -> int:
        """Repair the largest failed machine, or else service the one whose wear is furthest above its threshold."""
        if self._busy_days:
            return 0
        if any(self._has_failed):
            return 1 + max(index for index, has_failed in enumerate(self._has_failed) if has_failed)
        excesses = [0, *(wear - threshold for wear, threshold in zip(self._wear, thresholds, strict=True))]
        return excesses.index(max(excesses))

    def _reset_state(self) -> None:
        self._wear = self.np_random.uniform(0, self.LIFE_HOURS / 2, len(self.OUTPUTS)).tolist()
        self._has_failed = [False] * len(self.OUTPUTS)
        self._busy_days, self._crew_index, self._price = 0, 0, float(self.MEAN_PRICE)

    def _simulate_period(self, action: int) -> float:
        profit = 0.0
        if action:
            index = self._crew_index = action - 1
            is_repair = self._has_failed[index]
            profit -= self.REPAIR_COST if is_repair else self.SERVICE_COST
            self._busy_days, self._wear[index] = self.REPAIR_DAYS if is_repair else 1, 0
        for index, (load, failure_draw) in enumerate(self.np_random.random((len(self.OUTPUTS), 2)).tolist()):
            if self._busy_days and index == self._crew_index:
                self._has_failed[index] = self._busy_days > 1
            elif not self._has_failed[index]:
                age = self._wear[index] / self.LIFE_HOURS
                profit += self._price * self.OUTPUTS[index] * max(1 - 0.4 * age, 0)
                self._has_failed[index] = failure_draw < 0.2 * age**3
                self._wear[index] += 12 + 24 * load
        self._busy_days = max(self._busy_days - 1, 0)
        self._price = max(5, 0.7 * self._price + 0.3 * self.MEAN_PRICE + self.np_random.normal(0, 15))
        return profit

    def _get_observation(self) -> np.ndarray:
        return np.array([*self._wear, *self._has_failed, self._busy_days, self._price], np.float32)


class StorageEnv(OperationsEnv):
    """
    Trades a battery's energy each hour: it idles, or buys or sells at half or full power, within the battery's limits.

    The price has a morning and an evening peak, plus an AR(1) process. The observation is the stored energy in MWh,
    the hour of the day, and the price.
    """

    CAPACITY, EFFICIENCY, WEAR_COST = 80, 0.9, 4
    PURCHASES = (0, 10, 20, -10, -20)
    heuristic_grid: ClassVar = list(combinations(range(40, 125, 5), 2))

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        self.action_space = spaces.Discrete(len(self.PURCHASES))

    def action_masks(self) -> list[bool]:
        return [0 <= self._energy + purchase <= self.CAPACITY for purchase in self.PURCHASES]

    def select_heuristic_action(self, buy_price: float, sell_price: float) -> int:
        """Buy as much as possible below one price, and sell as much as possible above another."""
        candidates = (2, 1) if self._price < buy_price else (4, 3) if self._price > sell_price else ()
        masks = self.action_masks()
        return next((action for action in candidates if masks[action]), 0)

    def _reset_state(self) -> None:
        self._energy, self._hour, self._price_deviation = 0, int(self.np_random.integers(24)), 0.0
        self._advance_hour()

    def _simulate_period(self, action: int) -> float:
        purchase = self.PURCHASES[action]
        unit_price = self._price if purchase > 0 else self.EFFICIENCY * self._price - self.WEAR_COST
        self._energy += purchase
        self._advance_hour()
        return -purchase * unit_price

    def _advance_hour(self) -> None:
        self._hour = (self._hour + 1) % 24
        self._price_deviation = 0.9 * self._price_deviation + self.np_random.normal(0, 8)
        peaks = 35 * math.exp(-((self._hour - 8) ** 2) / 8) + 60 * math.exp(-((self._hour - 19) ** 2) / 8)
        self._price = 60 + peaks + self._price_deviation

    def _get_observation(self) -> np.ndarray:
        return np.array([self._energy, self._hour, self._price], np.float32)


gym.register("Inventory-v0", InventoryEnv, max_episode_steps=EPISODE_LENGTH)
gym.register("Maintenance-v0", MaintenanceEnv, max_episode_steps=EPISODE_LENGTH)
gym.register("Storage-v0", StorageEnv, max_episode_steps=EPISODE_LENGTH)
